"""The same as `cdssl pretrain`, under solo-learn's name for it."""

import sys

from cdssl_plugin.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
