"""Compiles an ONNX file or a PyTorch module into a pipeline, and steps it from your own loop.

model = gpipe.compile(module, images, loss="cross-entropy", stages=2, lr=1e-3)
for images, labels in loader:
    loss = model.step(images, labels)
model.copy_to(module)
"""

from gpipe._compiler import compile, export, plan
from gpipe._data import write_data
from gpipe._errors import ArgumentError, CompileError, Error
from gpipe._generation import TokenStream
from gpipe._model import Evaluation, Model, Plan, Spec, Step, load
from gpipe._options import CompileOptions, RunOptions
from gpipe._world import World

__all__ = [
    "ArgumentError",
    "CompileError",
    "CompileOptions",
    "Error",
    "Evaluation",
    "Model",
    "Plan",
    "RunOptions",
    "Spec",
    "Step",
    "TokenStream",
    "World",
    "compile",
    "export",
    "load",
    "plan",
    "write_data",
]
