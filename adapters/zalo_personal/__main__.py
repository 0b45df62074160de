"""Log in by QR code. Run this in the directory where zca-js is installed."""

import subprocess
import sys

from .adapter import SIDECAR

if __name__ == "__main__":
    try:
        sys.exit(subprocess.call(["node", SIDECAR, ".", "login"]))
    except FileNotFoundError:
        sys.exit("Zalo Personal needs Node.js 26 or later: no `node` is on the PATH")
