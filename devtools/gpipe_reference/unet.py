"""Writes a U-Net's graph at any size. Its weights are external, and written only on request."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper


@dataclass(frozen=True)
class Shape:
    """Each level halves the image and doubles the channels."""

    channels: int
    convolutions: int
    levels: int
    side: int


class UNet:
    def __init__(self, shape: Shape, path: Path) -> None:
        self.path, self.data = path, Path(f"{path}.data")
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.parameters = 0
        self._shape = shape
        path.write_bytes(self._model().SerializeToString())

    def write_weights(self, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        with self.data.open("wb") as file:
            for tensor in self.tensors:
                values = random.standard_normal(math.prod(tensor.dims), np.float32)
                (values / np.float32(math.sqrt(math.prod(tensor.dims[1:])))).tofile(file)

    def _op(self, name: str, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _weight(self, name: str, *dims: int) -> str:
        tensor = TensorProto(name=name, dims=dims, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": self.data.name, "offset": 4 * self.parameters}
        for key, value in (place | {"length": 4 * math.prod(dims)}).items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        self.parameters += math.prod(dims)
        return name

    def _block(self, scope: str, x: str, before: int, width: int) -> str:
        for layer in (f"/{scope}/{number}" for number in range(self._shape.convolutions)):
            kernel = self._weight(f"{layer}.weight", width, before, 3, 3)
            x = self._op(f"{layer}/Conv", "Conv", x, kernel, pads=[1] * 4)
            affine = (self._weight(f"{layer}.{name}", width) for name in ("scale", "shift"))
            x = self._op(f"{layer}/Norm", "InstanceNormalization", x, *affine)
            x, before = self._op(f"{layer}/LeakyRelu", "LeakyRelu", x), width
        return x

    def _model(self) -> onnx.ModelProto:
        shape = self._shape
        widths = [shape.channels << level for level in range(shape.levels + 1)]
        double = self._op("double", "Constant", value_floats=[1.0, 1.0, 2.0, 2.0])
        x, skips = self._block("down.0", "image", 3, widths[0]), []
        for level in range(1, shape.levels + 1):
            skips.append(x)
            x = self._op(f"/down.{level}/Pool", "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
            x = self._block(f"down.{level}", x, widths[level - 1], widths[level])
        for level in reversed(range(shape.levels)):
            x = self._op(f"/up.{level}/Resize", "Resize", x, "", double)
            x = self._op(f"/up.{level}/Concat", "Concat", x, skips[level], axis=1)
            x = self._block(f"up.{level}", x, 3 * widths[level], widths[level])
        self._op("mask", "Conv", x, self._weight("head.weight", 1, widths[0], 1, 1))
        image, mask = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", n, *[shape.side] * 2])
            for name, n in [("image", 3), ("mask", 1)]
        )
        graph = helper.make_graph(self.nodes, "unet", [image], [mask], self.tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
