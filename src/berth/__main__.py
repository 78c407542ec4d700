"""The entry point. It imports the command late, so that an early Ctrl-C is quiet too."""

import sys


def main() -> None:
    try:
        from berth import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
