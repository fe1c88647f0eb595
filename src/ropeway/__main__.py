"""The entry point of `ropeway` and `python -m ropeway`."""

from ropeway.core.imports import importing


def main() -> None:
    with importing():
        from ropeway.cli import main as cli
    cli.main()


if __name__ == "__main__":
    main()
