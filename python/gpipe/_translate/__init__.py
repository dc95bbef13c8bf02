"""How each ATen op becomes ONNX nodes that have its value and its gradient."""

from gpipe._translate import elementwise, indexing, layers, losses, pooling, reductions, shapes
from gpipe._translate.table import DECOMPOSITIONS, LOWERINGS, VIEWS, decomposition_of

__all__ = [
    "DECOMPOSITIONS",
    "LOWERINGS",
    "VIEWS",
    "decomposition_of",
    "elementwise",
    "indexing",
    "layers",
    "losses",
    "pooling",
    "reductions",
    "shapes",
]
