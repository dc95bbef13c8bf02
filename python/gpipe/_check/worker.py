"""Runs a library on an example, in a process that is part of no job and then forgets it.

Its arguments are the library, the example's file, and the file for the results.
"""

from __future__ import annotations

import sys

import numpy as np

from gpipe._arrays import Array, save_arrays
from gpipe._model import load

RATE = 2.0**40
"""One step of SGD is then so long that the weights' own rounding is lost in it."""


def main(library: str, example: str, output: str) -> None:
    data, results = dict(np.load(example)), dict[str, Array]()
    with load(library) as model:
        inputs = {name: data[name] for name in model.inputs}
        results |= {f"output/{name}": x for name, x in model.infer(inputs).items()}
        if model.training_inputs or model.trained_weights:
            model.set_learning_rate(RATE)
            results["loss/"] = np.array(
                model.step({name: data[name] for name in model.training_inputs})
            )
            results |= {
                f"weight/{n}": x for n, x in model.get_weights(model.trained_weights).items()
            }
    save_arrays(results, output)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except RuntimeError as error:
        sys.exit(str(error))
