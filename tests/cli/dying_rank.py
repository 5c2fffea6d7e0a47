"""The command, except that rank 1 is killed outright at its third shard."""

import os
import signal
import sys

from conformal_torch.cli import main
from conformal_torch.io.row_reader import RowReader

if __name__ == "__main__":
    read, shards_read = RowReader.read, []

    def read_or_die(*arguments):
        shards_read.append(None)
        if os.environ["RANK"] == "1" and len(shards_read) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return read(*arguments)

    RowReader.read = read_or_die
    sys.exit(main())
