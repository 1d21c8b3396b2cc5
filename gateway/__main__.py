"""`python -m gateway`, the same as the `towline` command."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the current folder first, where an application's `schemas.py` would hide ours.
    if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
        sys.path.append(sys.path.pop(0))
    from gateway.cli import main

    main()
