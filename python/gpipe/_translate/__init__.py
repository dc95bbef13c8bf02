"""How each ATen op becomes ONNX nodes that have its value and its gradient."""

from gpipe._translate import (
    complex_numbers,
    draws,
    elementwise,
    indexing,
    layers,
    losses,
    pooling,
    quantization,
    reductions,
    shapes,
)
from gpipe._translate.table import DECOMPOSITIONS, LOWERINGS, VIEWS, decomposition_of

__all__ = [
    "DECOMPOSITIONS",
    "LOWERINGS",
    "VIEWS",
    "complex_numbers",
    "decomposition_of",
    "draws",
    "elementwise",
    "indexing",
    "layers",
    "losses",
    "pooling",
    "quantization",
    "reductions",
    "shapes",
]
