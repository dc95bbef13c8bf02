"""Writes Llama's graph at any size, without its weights: enough to plan it.

python -m gpipe_reference.llama 70B llama.onnx
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int = 128_256
    length: int = 4096
    rope_base: float = 500_000.0
    epsilon: float = 1e-5
    # A GPT has learned positions, layer norms and an MLP without a gate.
    is_gpt: bool = False
    is_tied: bool = False

    @property
    def depth(self) -> int:
        return self.width // self.heads


# Those of Llama 3, and of Llama 2 for the size that it alone has.
SHAPES = {
    "8B": Shape(layers=32, width=4096, heads=32, key_heads=8, hidden=14_336),
    "13B": Shape(40, 5120, 40, key_heads=40, hidden=13_824, vocabulary=32_000, rope_base=10_000.0),
    "70B": Shape(layers=80, width=8192, heads=64, key_heads=8, hidden=28_672),
    "405B": Shape(layers=126, width=16_384, heads=128, key_heads=8, hidden=53_248),
}


class _Writer:
    """Names nodes as the TorchScript exporter does, and weights as Transformers does."""

    def __init__(self, shape: Shape, data_file: str) -> None:
        self.shape, self.data_file = shape, data_file
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.uses: Counter[str] = Counter()
        self.offset = 0

    def op(self, scope: str, kind: str, *operands: object, **attributes: Any) -> str:
        """Operands that are not names become constants."""
        inputs = [x if isinstance(x, str) else self.constant(scope, x) for x in operands]
        stem = f"{scope}/{kind}"
        name = f"{stem}_{self.uses[stem]}" if self.uses[stem] else stem
        self.uses[stem] += 1
        self.nodes.append(helper.make_node(kind, inputs, [f"{name}_output_0"], name, **attributes))
        return f"{name}_output_0"

    def constant(self, scope: str, value: object) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.op(scope, "Constant", value=numpy_helper.from_array(array))

    def weight(self, scope: str, *sizes: int) -> str:
        name = scope.strip("/").replace("/", ".") + ".weight"
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=sizes)
        tensor.data_location = TensorProto.EXTERNAL
        length = 4 * math.prod(sizes)
        for key, value in {
            "location": self.data_file,
            "offset": self.offset,
            "length": length,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        self.offset += length
        return name

    def linear(self, scope: str, x: str, inputs: int, outputs: int) -> str:
        weight = self.op(scope, "Transpose", self.weight(scope, outputs, inputs), perm=[1, 0])
        return self.op(scope, "MatMul", x, weight)

    def norm(self, scope: str, x: str) -> str:
        if self.shape.is_gpt:
            return self.op(scope, "LayerNormalization", x, self.weight(scope, self.shape.width))
        mean = self.op(scope, "ReduceMean", self.op(scope, "Pow", x, 2.0), axes=[-1])
        root = self.op(scope, "Sqrt", self.op(scope, "Add", mean, self.shape.epsilon))
        unit = self.op(scope, "Mul", x, self.op(scope, "Div", 1.0, root))
        return self.op(scope, "Mul", self.weight(scope, self.shape.width), unit)

    def rotary_tables(self, scope: str, positions: str) -> tuple[str, str]:
        depth = self.shape.depth
        frequencies = self.shape.rope_base ** -(np.arange(0, depth, 2)[None] / depth)
        column = self.op(scope, "Unsqueeze", positions, [1])
        column = self.op(scope, "Cast", column, to=TensorProto.FLOAT)
        half = self.op(scope, "Mul", column, frequencies)
        angles = self.op(scope, "Concat", half, half, axis=-1)
        return self.op(scope, "Cos", angles), self.op(scope, "Sin", angles)

    def causal_mask(self, scope: str, positions: str) -> str:
        visible = self.op(
            scope, "LessOrEqual", positions, self.op(scope, "Unsqueeze", positions, [1])
        )
        return self.op(scope, "Where", visible, 0.0, np.finfo(np.float32).min)

    def attention(self, scope: str, x: str, cos: str, sin: str, mask: str) -> str:
        s = self.shape

        def project(name: str, heads: int) -> str:
            flat = self.linear(f"{scope}/{name}", x, s.width, heads * s.depth)
            split = self.op(scope, "Reshape", flat, [-1, s.length, heads, s.depth])
            return self.op(scope, "Transpose", split, perm=[0, 2, 1, 3])

        def rotate(heads: str) -> str:
            if s.is_gpt:
                return heads
            low = self.op(scope, "Slice", heads, [0], [s.depth // 2], [3])
            high = self.op(scope, "Slice", heads, [s.depth // 2], [s.depth], [3])
            turned = self.op(scope, "Concat", self.op(scope, "Neg", high), low, axis=-1)
            terms = self.op(scope, "Mul", heads, cos), self.op(scope, "Mul", turned, sin)
            return self.op(scope, "Add", *terms)

        def repeat(heads: str) -> str:
            groups = self.op(scope, "Unsqueeze", heads, [2])
            groups = self.op(scope, "Expand", groups, [1, 1, s.heads // s.key_heads, 1, 1])
            return self.op(scope, "Reshape", groups, [-1, s.heads, s.length, s.depth])

        q = project("q_proj", s.heads)
        k, v = project("k_proj", s.key_heads), project("v_proj", s.key_heads)
        q, k, v = rotate(q), repeat(rotate(k)), repeat(v)
        scores = self.op(scope, "MatMul", q, self.op(scope, "Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.op(scope, "Add", self.op(scope, "Mul", scores, s.depth**-0.5), mask)
        mixed = self.op(scope, "MatMul", self.op(scope, "Softmax", scores, axis=-1), v)
        mixed = self.op(scope, "Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = self.op(scope, "Reshape", mixed, [-1, s.length, s.width])
        return self.linear(f"{scope}/o_proj", mixed, s.width, s.width)

    def mlp(self, scope: str, x: str) -> str:
        width, hidden, activation = self.shape.width, self.shape.hidden, f"{scope}/act_fn"
        first = "up_proj" if self.shape.is_gpt else "gate_proj"
        y = self.linear(f"{scope}/{first}", x, width, hidden)
        y = self.op(activation, "Mul", y, self.op(activation, "Sigmoid", y))
        if not self.shape.is_gpt:
            y = self.op(scope, "Mul", y, self.linear(f"{scope}/up_proj", x, width, hidden))
        return self.linear(f"{scope}/down_proj", y, hidden, width)

    def graph(self) -> onnx.GraphProto:
        s = self.shape
        table = self.weight("/model/embed_tokens", s.vocabulary, s.width)
        x = self.op("/model/embed_tokens", "Gather", table, "input_ids")
        if s.is_gpt:
            x = self.op("/model", "Add", x, self.weight("/model/positions", s.length, s.width))
        positions = self.op("/model", "Range", 0, s.length, 1)
        mask = self.causal_mask("/model", positions)
        cos, sin = self.rotary_tables("/model/rotary_emb", positions)
        for layer in (f"/model/layers.{number}" for number in range(s.layers)):
            normed = self.norm(f"{layer}/input_layernorm", x)
            attended = self.attention(f"{layer}/self_attn", normed, cos, sin, mask)
            x = self.op(layer, "Add", x, attended)
            normed = self.norm(f"{layer}/post_attention_layernorm", x)
            x = self.op(layer, "Add", x, self.mlp(f"{layer}/mlp", normed))
        x = self.norm("/model/norm", x)
        head = table if s.is_tied else self.weight("/lm_head", s.vocabulary, s.width)
        self.op("/lm_head", "MatMul", x, self.op("/lm_head", "Transpose", head, perm=[1, 0]))
        self.nodes[-1].output[0] = "logits"
        tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", s.length])
        logits = helper.make_tensor_value_info(
            "logits", TensorProto.FLOAT, ["batch", s.length, s.vocabulary]
        )
        return helper.make_graph(self.nodes, "llama", [tokens], [logits], self.tensors)


def write_llama(path: Path, shape: Shape) -> Path:
    """The weights are said to be in `path` with ".data" appended, which is not written."""
    graph = _Writer(shape, f"{path.name}.data").graph()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    write_llama(arguments.output, SHAPES[arguments.size])
