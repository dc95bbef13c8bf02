"""Files that are quantised already give ONNX Runtime's results, and stay small."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from ml_dtypes import int4, uint4
from onnxruntime import quantization

from gpipe_reference import tensors
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, run
from graphs import Graph, assert_close, check_inference

MICROSOFT = {"domain": "com.microsoft"}


def integers(g, dtype, *shape):
    least, end = {int4: (-8, 8), uint4: (0, 16), np.int8: (-128, 128), np.uint8: (0, 256)}[dtype]
    return g.random.integers(least, end, shape).astype(dtype)


def scales(g, *shape):
    return g.random.uniform(0.01, 0.03, shape).astype(np.float32)


def matmul_nbits(g, x, k, n, bits=4, block=32, zero_points=None, bias=False, **attributes):
    blocks = -(-k // block)
    operands = [x, g.weight(integers(g, np.uint8, n, blocks, block * bits // 8))]
    operands.append(g.weight(scales(g, n, blocks)))
    if zero_points == "floats":
        operands.append(g.weight(g.normal(n, blocks) + 8))
    else:
        packed = n, -(-blocks * bits // 8)
        operands.append(g.weight(integers(g, np.uint8, *packed)) if zero_points else "")
    operands += ["", g.weight(g.normal(n))] if bias else []
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    return g.op("MatMulNBits", *operands, **sizes, **attributes, **MICROSOFT)


def weight_bytes(plan):
    return sum(stage["weight_bytes"] for stage in json.loads(plan.read_text())["stages"])


@pytest.mark.parametrize("rows", [3, 40])
def test_matmul_nbits(rows, target, tmp_path):
    """With few rows and many, and blocks that the rows' ends cut short."""
    g = Graph()
    for k, options in [
        (192, {}),
        (256, {"block": 128, "zero_points": "packed", "bias": True}),
        (96, {"zero_points": "floats"}),
        (72, {"zero_points": "packed"}),
        (50, {"block": 16}),
        (160, {"bits": 8}),
        (96, {"bits": 8, "zero_points": "packed"}),
        (128, {"bits": 2}),
    ]:
        g.output(matmul_nbits(g, g.input(g.normal(1, rows, k)), k, 37, **options))
    check_inference(g, tmp_path, target=target, stages=1)


def test_lookups_in_quantized_tables(target, tmp_path):
    g = Graph()
    tokens = g.input(g.random.integers(-50, 50, (3, 7)))
    for dtype, has_zero_points in [(int4, False), (int4, True), (uint4, False), (uint4, True)]:
        operands = [g.weight(integers(g, dtype, 50, 80)), tokens, g.weight(scales(g, 50, 3))]
        operands += [g.weight(integers(g, dtype, 50, 3))] if has_zero_points else []
        g.output(g.op("GatherBlockQuantized", *operands, block_size=32, **MICROSOFT))
    for bits in [4, 8]:
        table = g.weight(integers(g, np.uint8, 50, 8 * bits))
        operands = table, tokens, g.weight(scales(g, 50, 2))
        g.output(g.op("GatherBlockQuantized", *operands, bits=bits, block_size=32, **MICROSOFT))
    # A table of bytes, whose entries are dequantised after the lookup.
    entries = g.op("Gather", g.weight(integers(g, np.int8, 50, 90)), tokens)
    g.output(g.op("DequantizeLinear", entries, 0.1, np.int8(3)))
    check_inference(g, tmp_path, target=target, stages=1)


@pytest.mark.parametrize("dtype", [int4, uint4, np.int8, np.uint8])
def test_dequantized_matrices(dtype, target, tmp_path):
    g = Graph()
    k, n = 96, 72
    for shape, attributes in [
        ((), {}),
        ((n,), {"axis": 1}),
        ((k,), {"axis": 0}),
        ((3, n), {"axis": 0, "block_size": 32}),
        ((k, 5), {"axis": -1, "block_size": 16}),
        ((k, 12), {"axis": 1, "block_size": 6}),
    ]:
        for has_zero_points in [False, True]:
            operands = [g.weight(integers(g, dtype, k, n)), g.weight(scales(g, *shape))]
            operands += [g.weight(integers(g, dtype, *shape))] if has_zero_points else []
            matrix = g.op("DequantizeLinear", *operands, **attributes)
            g.output(g.op("MatMul", g.input(g.normal(2, k)), matrix))
    # Readers that have no kernel for codes.
    operands = g.weight(integers(g, dtype, k, n)), g.weight(scales(g, 3, n))
    g.output(g.op("Tanh", g.op("DequantizeLinear", *operands, axis=0, block_size=32)))
    operands = g.weight(integers(g, dtype, 40, 16, 3, 3)), g.weight(scales(g, 40))
    filters = g.op("DequantizeLinear", *operands, axis=0)
    g.output(g.op("Conv", g.input(g.normal(1, 16, 5, 5)), filters))
    check_inference(g, tmp_path, target=target, stages=1)


def test_matrices_take_their_bits_in_memory(tmp_path):
    g, side = Graph(), 512
    x = matmul_nbits(g, g.batched(g.normal(2, side)), side, side, block=128)
    operands = g.weight(integers(g, np.int8, side, side)), g.weight(scales(g, side))
    x = g.op("MatMul", x, g.op("DequantizeLinear", *operands))
    x, _, zero_point = g.op("DynamicQuantizeLinear", x, outputs=3)
    g.output(g.op("MatMulInteger", x, g.weight(integers(g, np.int8, side, side)), zero_point))
    model, _ = g.save(tmp_path)
    run(BIN / "gpipe-plan", model, stages=1, plan=tmp_path / "plan.json")
    assert weight_bytes(tmp_path / "plan.json") == pytest.approx(2.5 * side * side, rel=0.03)


@pytest.mark.parametrize("instructions", ["ALL", "AVX2"])
def test_sums_of_bytes_are_exact(instructions, target, monkeypatch, tmp_path):
    """Beyond what float32 holds, and beyond where AVX2's products of pairs saturate."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instructions)
    g, expected = Graph(), {}
    for left, right, batch in [(np.uint8, np.int8, ()), (np.int8, np.uint8, (2,))]:
        a, b = integers(g, left, *batch, 5, 1300), integers(g, right, *batch, 1300, 200)
        a[..., 0, :], b[..., 0] = np.iinfo(left).max, np.iinfo(right).max
        zeros = integers(g, left, 5), integers(g, right, 200)
        name = g.op("MatMulInteger", g.input(a), g.weight(b), *map(g.weight, zeros))
        expected[name] = (a.astype(np.int32) - zeros[0][:, None]) @ (b.astype(np.int32) - zeros[1])
        g.output(name)
    model, data = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "program", target=target, stages=1)
    assert_close(program.infer(data), expected)


def test_onnx_runtimes_fused_integer_products(tmp_path):
    g = Graph()
    matrix, scale = g.weight(integers(g, np.uint8, 40, 24) // 2), g.weight(scales(g, 24))
    zero_point, bias = np.uint8(60), g.weight(g.normal(24))
    x = g.input(g.normal(3, 40))
    g.output(g.op("DynamicQuantizeMatMul", x, matrix, scale, zero_point, bias, **MICROSOFT))
    operands = g.input(integers(g, np.uint8, 3, 40)), matrix, np.float32(0.02), scale
    g.output(g.op("MatMulIntegerToFloat", *operands, np.uint8(120), zero_point, bias, **MICROSOFT))
    check_inference(g, tmp_path, stages=1)


def test_integer_convolutions(target, tmp_path):
    g = Graph()
    for image, filters, attributes in [
        ((2, 6, 9, 8), (4, 6, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 9, 8), (9, 2, 3, 3), {"group": 3, "dilations": [2, 1], "pads": [2, 1, 2, 1]}),
        ((2, 5, 7, 7), (10, 1, 3, 3), {"group": 5, "auto_pad": "SAME_UPPER"}),
        ((2, 3, 11), (4, 3, 4), {}),
    ]:
        operands = g.input(integers(g, np.uint8, *image)), g.weight(integers(g, np.uint8, *filters))
        g.output(g.op("ConvInteger", *operands, np.uint8(120), np.uint8(131), **attributes))
    check_inference(g, tmp_path, target=target, stages=1)


def small_network():
    g = Graph(opset=17)

    def layer(*shape):
        return g.weight(g.normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5))

    x = g.op("Conv", g.batched(g.normal(4, 3, 8, 8)), layer(16, 3, 3, 3), layer(16), pads=[1] * 4)
    y = g.op("Conv", g.op("LeakyRelu", x, alpha=0.1), layer(16, 1, 3, 3), group=16, pads=[1] * 4)
    x = g.op("Concat", g.op("Add", x, y), g.op("Mul", x, g.op("Sigmoid", y)), axis=1)
    x = g.op("Flatten", g.op("GlobalAveragePool", x))
    x = g.op("Gemm", x, layer(200, 32), layer(200), transB=1)
    return g.output(g.op("MatMul", x, layer(200, 50)))


@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_what_onnx_runtimes_quantizer_writes(form, tmp_path):
    g = small_network()
    (floats, data), model = g.save(tmp_path), tmp_path / "quantized.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(g.model()), floats)

    class Batches(quantization.CalibrationDataReader):
        left = iter([g.data])

        def get_next(self):
            return next(self.left, None)

    # ONNX Runtime's own sums can saturate with 8 bits of weights.
    options = {"weight_type": quantization.QuantType.QUInt8, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(floats, model, **options)
    else:
        options |= {"activation_type": options["weight_type"], "per_channel": True}
        quantization.quantize_static(
            floats, model, Batches(), quantization.QuantFormat[form], **options
        )
    if form == "QOperator":
        assert {node.op_type for node in onnx.load(model).graph.node} >= {
            *("QGemm", "QLinearAdd", "QLinearConcat", "QLinearGlobalAveragePool"),
            *("QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid"),
        }
    (expected,) = onnxruntime.InferenceSession(model).run(None, g.data)
    (actual,) = Program.compile(model, tmp_path / "program", batch=4).infer(data).values()
    # A rounding that falls the other way moves a result by a step or two, of 255.
    assert np.abs(actual - expected).max() <= np.ptp(expected) / 100
    assert np.abs(actual - expected).mean() <= np.ptp(expected) / 2000


def test_adapters_on_a_quantized_file_are_merged_without_rounding(tmp_path):
    g = Graph()
    x = matmul_nbits(g, g.batched(g.normal(8, 64)), 64, 96, name="first")
    g.output(matmul_nbits(g, g.op("Tanh", x), 96, 64, zero_points="packed", name="second"))
    model, data = g.save(tmp_path, labels=g.normal(8, 64))
    program = Program.compile(model, tmp_path / "program", loss="mse", lora="first", stages=2)
    losses = program.train(data, steps=5, lr=0.01, checkpoint=tmp_path / "tuned")
    assert losses[-1] < losses[0]
    assert len(checkpoint_weights(tmp_path / "tuned")) == 3

    run(BIN / "gpipe-export", model, tmp_path / "tuned", output=tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert [x.name for x in tuned.graph.node if x.op_type == "MatMulNBits"] == ["second"]
    assert len(tuned.graph.initializer) == 4
    (exported,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, g.data)
    (inferred,) = program.infer(data, weights=tmp_path / "tuned").values()
    np.testing.assert_allclose(exported, inferred, atol=1e-5)
    assert np.abs(inferred - next(iter(g.expected().values()))).max() > 0.01


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda g, node: g.weights.update(weight1=g.normal(5)), "'weight1' is float32[5]"),
        (lambda g, node: g.weights.update(weight0=np.zeros(9, "u1")), "'weight0' is uint8[9]"),
        (lambda g, node: node.input.append("weight0"), "g_idx"),
        (lambda g, node: node.input.insert(1, "input0"), "stored weights"),
        (lambda g, node: setattr(node.attribute[0], "i", -4), "positive sizes"),
        (lambda g, node: g.output(g.op("Neg", g.weight(integers(g, int4, 3)))), "of 4 bits"),
    ],
)
def test_a_malformed_file_is_refused(change, cause, tmp_path):
    g = Graph()
    g.output(matmul_nbits(g, g.input(g.normal(2, 64)), 64, 8))
    change(g, g.nodes[0])
    refusal = attempt(BIN / "gpipe-plan", g.save(tmp_path)[0])
    assert refusal.returncode == 1
    assert "node '" in refusal.stderr
    assert cause in refusal.stderr


def test_a_stored_file_may_have_the_models_own_tensors(tmp_path):
    g = Graph()
    codes = g.weight(integers(g, np.int8, 96, 72), "codes")
    matrix = g.op("DequantizeLinear", codes, g.weight(scales(g, 72), "scales"), axis=1)
    g.output(
        g.op("Add", g.op("MatMul", g.input(g.normal(2, 96)), matrix), g.weight(g.normal(72), "b"))
    )
    model, data = g.save(tmp_path)
    program, file = Program.compile(model, tmp_path / "program"), tmp_path / "own.safetensors"
    own = g.weights | {"b": g.normal(72)}
    tensors.save(own, file)
    assert_close(program.infer(data, weights=file), g.expected(b=own["b"]))

    tensors.save(own | {"codes": own["codes"] // 2}, file)
    with pytest.raises(RuntimeError, match="other values in 'codes'"):
        program.infer(data, weights=file)
    run(BIN / "gpipe-export", model, file, output=tmp_path / "other.onnx")
    other = Program.compile(tmp_path / "other.onnx", tmp_path / "other")
    assert_close(other.infer(data, weights=file), g.expected(b=own["b"], codes=own["codes"] // 2))
