"""`python -m aiocoll`, the same as the `aiocoll` command."""

import sys

from aiocoll._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
