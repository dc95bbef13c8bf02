"""A file is computed in the types that it computes in, or refused."""

import numpy as np
import pytest
from onnx import TensorProto

from gpipe_reference.tools import BIN, Program, attempt
from graphs import Graph, assert_close, check_inference


def test_half_weights_that_are_cast_up_give_float32_results(tmp_path):
    g = Graph()
    weight = g.op("Cast", g.weight(g.normal(32, 32).astype(np.float16)), to=TensorProto.FLOAT)
    g.output(g.op("MatMul", g.batched(g.normal(8, 32)), weight))
    model, data = g.save(tmp_path)
    assert_close(Program.compile(model, tmp_path / "program").infer(data), g.expected(), 1e-6)


def test_a_cast_to_half_and_back_rounds(tmp_path):
    g = Graph()
    x = g.batched(g.normal(8, 32))
    rounded = g.op("Cast", g.op("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    model, data = g.output(rounded).save(tmp_path)
    (output,) = Program.compile(model, tmp_path / "program").infer(data).values()
    np.testing.assert_array_equal(output, g.data[x].astype(np.float16))


def test_an_output_that_is_cast_to_bfloat16_is_rounded(tmp_path):
    g = Graph()
    x = g.batched(np.array([[1 + 2**-8, 1 + 3 * 2**-8, -8.478]], np.float32))
    model, data = g.output(g.op("Cast", x, to=TensorProto.BFLOAT16)).save(tmp_path)
    (output,) = Program.compile(model, tmp_path / "program").infer(data).values()
    np.testing.assert_array_equal(output, [[1, 1 + 2**-6, -8.5]])


def test_doubles_are_computed_in_float32_only_on_request(tmp_path):
    g = Graph()
    x = g.batched(g.random.standard_normal((8, 4)))
    g.output(g.op("MatMul", x, g.weight(g.random.standard_normal((4, 4))), name="product"))
    refusal = attempt(BIN / "gpipe-plan", g.save(tmp_path)[0])
    assert refusal.returncode == 1
    assert all(phrase in refusal.stderr for phrase in ["'product'", "float64", "--precision f32"])
    check_inference(g, tmp_path, precision="f32")


def test_a_table_of_doubles_that_folds_away_is_no_reason_to_refuse(tmp_path):
    g = Graph()
    table = g.op("Sqrt", g.op("Cast", np.arange(4), to=TensorProto.DOUBLE))
    table = g.op("Cast", table, to=TensorProto.FLOAT)
    check_inference(g.output(g.op("Mul", g.batched(g.normal(8, 4)), table)), tmp_path)


@pytest.mark.parametrize("divisor", [3.0, 1e-30, np.inf])
def test_a_remainder_is_exact(divisor, target, tmp_path):
    g = Graph()
    x = g.batched(np.array([[1e30, -7.5, 16777216, 0.1]], "f"))
    model, data = g.output(g.op("Mod", x, divisor, fmod=1)).save(tmp_path)
    (output,) = Program.compile(model, tmp_path / "program", target=target).infer(data).values()
    np.testing.assert_array_equal(output, np.fmod(g.data[x], np.float32(divisor)))


def test_a_relu_after_a_product_keeps_nan(target, tmp_path):
    g = Graph()
    x = g.normal(8, 16)
    x[3, 0] = np.nan
    g.output(g.op("Relu", g.op("Gemm", g.batched(x), g.weight(g.normal(16, 16)), g.normal(16))))
    model, data = g.save(tmp_path)
    (output,) = Program.compile(model, tmp_path / "program", target=target).infer(data).values()
    np.testing.assert_array_equal(np.isnan(output).all(1), np.arange(8) == 3)
