"""`python -m pyro_pacoh` is the command `pyro-pacoh`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
