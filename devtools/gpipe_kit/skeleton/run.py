"""Checks and times gpipe on this host's GPU: python run.py --help."""

import sys
from pathlib import Path

from gpipe_kit.main import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent))
