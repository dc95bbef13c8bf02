"""Captures a module for any batch and any lengths, by tracing it at the corners of a box of sizes.

Its constants must be linear in each size. One more trace, at the longest lengths, confirms that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpipe._call import Call
from gpipe._capture.batching import BATCH, Array, Capture, Polynomial, varying_constants
from gpipe._capture.effects import trace_for_all_calls, trace_past_assertions
from gpipe._capture.trace import Setting, Shapes, Trace, differences
from gpipe._graph import Node, Place, Refusal

Symbols = Mapping[str, Sequence[str]]
"""For each argument, the name of each axis."""
Sizes = Mapping[str, int]

# Apart from each other, and from the sizes of 0 and 1 that ops treat in their own ways.
_CORNERS = [(7, 11), (13, 17), (19, 23)]
_OTHER_BATCH = 5
_VARIES = "the module's graph changes with the length of its input; give it a fixed length"


def _shapes_at(symbols: Symbols, sizes: Sizes) -> Shapes:
    return {name: [sizes[each] for each in axes] for name, axes in symbols.items()}


def _fit(points: Sequence[Sizes], arrays: Sequence[Array]) -> Polynomial | None:
    """From all points but the last, which tests it."""
    if len({(x.shape, x.dtype) for x in arrays}) > 1 or arrays[0].dtype.kind == "b":
        return None
    names = list(points[0])
    products = [x for n in range(len(names) + 1) for x in itertools.combinations(names, n)]
    matrix = np.array([[math.prod(x[name] for name in each) for each in products] for x in points])
    values: Array = np.reshape(arrays, (len(points), -1))
    # Relative to the first, so that what is equal in all stays exact, however large.
    factors = np.linalg.solve(matrix[:-1], (values - values[0])[:-1]).round().astype(values.dtype)
    factors[0] += values[0]
    if (matrix @ factors != values).any():
        return None
    terms = zip(products, factors.reshape(-1, *arrays[0].shape), strict=True)
    return Polynomial({product: factor for product, factor in terms if factor.any()})


def _find_laws(
    call: Call, setting: Setting, first: Trace, symbols: Symbols, points: Sequence[Sizes]
) -> dict[Node, Polynomial]:
    # One at a time, since a large model's traces are large.
    others = (
        trace_past_assertions(call, replace(setting, shapes=_shapes_at(symbols, sizes)))[0]
        for sizes in points[1:]
    )
    values = varying_constants(first, others, len(points))
    if isinstance(values, Place):
        raise Refusal(_VARIES, values)
    laws = {}
    for node, arrays in values.items():
        if not (law := _fit(points, arrays)):
            raise Refusal(_VARIES, node.place)
        laws[node] = law
    return laws


def capture_for_any_length(call: Call, symbols: Symbols, longest: int) -> Capture:
    """For training and inference. The first axis of each argument is `BATCH`."""
    names = list(dict.fromkeys(itertools.chain(*symbols.values())))
    corners = itertools.product(*_CORNERS[: len(names)])
    points = [dict(zip(names, corner, strict=True)) for corner in corners]
    points.append({name: longest - n for n, name in enumerate(names, -1)} | {BATCH: _OTHER_BATCH})
    shapes = _shapes_at(symbols, points[0])
    capture = Capture({}, shapes, dict.fromkeys(symbols, 0), symbols=symbols)
    for trains in [True, False]:
        first, setting = trace_for_all_calls(call, Setting(trains, shapes))
        # Without dropout one graph serves both modes, which halves the time.
        if trains or any(differences(capture.traces[True], first)):
            capture.traces[trains] = first
            capture.laws |= _find_laws(call, setting, first, symbols, points)
    return capture
