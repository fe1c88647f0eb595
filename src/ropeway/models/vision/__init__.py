"""Image files to tiles of pixels, and to the text that stands for them in a prompt."""
