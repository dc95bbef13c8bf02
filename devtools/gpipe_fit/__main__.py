"""Usage: ./dev python -m gpipe_fit COMMAND DATA. docs/cost-model.md describes the data."""

import argparse
from pathlib import Path

from gpipe_fit import coefficients, errors, model, training_runs

COMMANDS = {
    "coefficients": f"fit to all single ops, and rewrite {model.COEFFICIENTS.name}",
    "errors": "print the errors on shapes, sizes and GPUs that are left out of a fit",
    "models": "print the errors of the built-in coefficients on whole models",
}
ON_RUNS = {
    "runs": (training_runs.print_errors, "print the errors on published training runs"),
    "rankings": (training_runs.print_rankings, "print how well published layouts are ranked"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpipe_fit", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary).add_argument("folder", type=Path)
    for name, (_, summary) in ON_RUNS.items():
        commands.add_parser(name, help=summary).add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.command in ON_RUNS:
        ON_RUNS[arguments.command][0](arguments.file)
        return
    if not (arguments.folder / "gpus.csv").is_file():
        parser.error(f"{arguments.folder} has no gpus.csv")

    if arguments.command == "coefficients":
        fitted = coefficients.fit_all(arguments.folder)
        model.COEFFICIENTS.write_text(coefficients.format_file(fitted))
    elif arguments.command == "errors":
        print(errors.format_table(errors.measure(arguments.folder)))
    else:
        # Only this needs PyTorch, which is slow to load.
        from gpipe_fit import whole_models

        outcomes = whole_models.measure(arguments.folder, model.ROOT / "build" / "fit")
        print(errors.format_table(list(outcomes)))


if __name__ == "__main__":
    main()
