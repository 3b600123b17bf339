"""Runs a command of `steppe` that is told to stop when its standard input closes, as it does when its parent dies."""

import os
import signal
import sys
import threading

from steppe.cli.main import main


def _stop_when_closed() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_closed, daemon=True).start()
    sys.exit(main())
