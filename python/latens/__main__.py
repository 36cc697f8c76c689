"""The `latens` command. The process becomes the real program, which starts its ranks by running itself."""

import os
import signal
import sys

from latens._native import FOLDER


def main() -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    os.execv(FOLDER / "latens", ["latens", *sys.argv[1:]])


if __name__ == "__main__":
    main()
