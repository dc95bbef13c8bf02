"""The package's commands."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from gpipe._errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpipe")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "from-hf", help="write the graph of a model from Transformers, without loading its weights"
    )
    command.add_argument("model", metavar="NAME_OR_FOLDER")
    command.add_argument("-o", "--output", type=Path, default=Path("model.onnx"))
    command.add_argument("--length", type=int, help="fixes it, in place of the symbol `sequence`")
    arguments = parser.parse_args()
    if arguments.length is not None and arguments.length < 1:
        parser.error("--length must be positive")

    from gpipe import _from_hf  # Here, since Transformers takes seconds to import.

    try:
        _from_hf.write_graph(arguments.model, arguments.output, arguments.length)
    except Error as error:
        sys.exit(f"gpipe: error: {error}")


if __name__ == "__main__":
    main()
