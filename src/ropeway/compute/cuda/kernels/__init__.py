"""The GPU's kernels. A row's bits depend on neither its batch nor the tile that it falls in."""
