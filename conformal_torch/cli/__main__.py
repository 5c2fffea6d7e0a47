"""For `torchrun -m conformal_torch.cli`."""

import sys

from conformal_torch.cli import main

if __name__ == "__main__":
    sys.exit(main())
