"""The same as `freqdiff train`."""

import sys

from freqdiff.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
