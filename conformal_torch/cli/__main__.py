"""Runs the command as a module, which `torchrun -m conformal_torch.cli` needs."""

import sys

from conformal_torch.cli import main

if __name__ == "__main__":
    sys.exit(main())
