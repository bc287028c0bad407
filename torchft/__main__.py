"""`python -m torchft` runs the same command line as `torchft`."""

import sys

from torchft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
