"""The same as `cdssl linear`, under solo-learn's name for it."""

import sys

from cdssl_plugin.cli import main

if __name__ == "__main__":
    main(["linear", *sys.argv[1:]])
