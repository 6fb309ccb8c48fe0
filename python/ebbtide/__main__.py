"""`python -m ebbtide` is the `ebbtide` command."""

import sys

from _ebbtide_command import main

if __name__ == "__main__":
    sys.exit(main())
