"""The same as `freqdiff search`."""

import sys

from freqdiff.cli import main

if __name__ == "__main__":
    main(["search", *sys.argv[1:]])
