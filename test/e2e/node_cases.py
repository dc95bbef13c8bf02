"""Runs one of the ONNX package's own node tests through the compiler and the compiled program."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from gpipe_reference.tools import BIN, Program, attempt

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
NAMES = sorted(path.name for path in FOLDER.iterdir())

# For each op, the inputs that decide a shape or the graph's structure.
SHAPE_GIVING = {
    "AffineGrid": [1],
    "BlackmanWindow": [0],
    "CenterCropPad": [1],
    "Col2Im": [1, 2],
    "ConstantOfShape": [0],
    "CumProd": [1],
    "CumSum": [1],
    "DFT": [1, 2],
    "Dropout": [1, 2],
    "Expand": [1],
    "HammingWindow": [0],
    "HannWindow": [0],
    "If": [0],
    "Loop": [0, 1],
    "MaxUnpool": [2],
    "NonMaxSuppression": [2, 3, 4],
    "OneHot": [1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Reduce": [1],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "STFT": [1, 3],
    "SequenceAt": [1],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "SplitToSequence": [1],
    "Squeeze": [1],
    "Tile": [1],
    "TopK": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
}


class Refused(Exception):
    """The compiler declined the model, with status 1 and a message."""


def load_model(name):
    return onnx.load(FOLDER / name / "model.onnx")


def shape_giving(graph, outputs=()):
    """The names of the values whose elements some shape, or one of `outputs`, depends on."""
    names = set(outputs)
    for node in reversed(graph.node):
        for branch in node.attribute:
            if branch.HasField("g"):
                wanted = names.intersection(node.output)
                names |= shape_giving(branch.g, [x.name for x in branch.g.output if wanted])
        op = "Reduce" if node.op_type.startswith("Reduce") else node.op_type
        names.update(x for index, x in enumerate(node.input) if index in SHAPE_GIVING.get(op, []))
        if names.intersection(filter(None, node.output)) and op not in ("Shape", "Size"):
            names.update(node.input[:1] if op == "CastLike" else node.input)
    return names


def read_tensors(name, kind, values):
    """Leaves out sequences and optionals, which no data file can hold."""
    folder = FOLDER / name / "test_data_set_0"
    return {
        value.name: numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{index}.pb"))
        for index, value in enumerate(values)
        if value.type.HasField("tensor_type")
    }


def expected_outputs(name, graph):
    """ONNX's data for QLinearMatMul wraps around, where its text and ONNX Runtime saturate. That
    for the inverse DFT has its own rounding errors, above the tolerance, where the answer is 0."""
    outputs = read_tensors(name, "output", graph.output)
    inputs = list(read_tensors(name, "input", graph.input).values())
    if name.startswith("test_dft_inverse"):
        exact = np.fft.ifft(inputs[0].astype(float).view(complex)[..., 0], axis=1)
        exact = np.stack([exact.real, exact.imag], -1).astype(np.float32)
        np.testing.assert_allclose(outputs["y"], exact, 1e-5, 1e-6)
        outputs["y"] = exact
    if name.startswith("test_qlinearmatmul") and "_int8" in name:
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
        sums = (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)
        exact = np.rint(sums * (a_scale * b_scale / scale) + zero)
        assert (exact.astype(np.int32).astype(np.int8) == outputs["y"]).all()
        outputs["y"] = exact.clip(-128, 127).astype(np.int8)
    return outputs


def storable(array):
    """NumPy's files have no bfloat16, float8 or 4-bit types. Wider ones hold the same values."""
    if array.dtype.isbuiltin == 1:
        return array
    return array.astype(np.int32 if "int" in array.dtype.name else np.float32)


def tolerances(name, dtype):
    """ONNX's own, but for a rounding's worth in types that are coarser than they are."""
    path = FOLDER / name / "data.json"
    stated = json.loads(path.read_text()) if path.exists() else {}
    relative = 2**-7 if dtype.name == "bfloat16" else stated.get("rtol", 1e-3)
    return {"rtol": relative, "atol": stated.get("atol", 1e-7)}


def run_case(name, folder):
    """Returns if the answers are right. Raises `Refused`, or anything else for a fault."""
    graph = load_model(name).graph
    inputs = {key: storable(x) for key, x in read_tensors(name, "input", graph.input).items()}
    flags = []
    for index, key in enumerate(sorted(shape_giving(graph) & inputs.keys())):
        np.save(folder / f"constant{index}.npy", inputs.pop(key))
        flags += ["--constant", f"{key}={folder / f'constant{index}.npy'}"]
    data, program = folder / "data.npz", Program(folder / "program")
    np.savez(data, **inputs)
    if any(size.dim_param for x in graph.input for size in x.type.tensor_type.shape.dim):
        flags += ["--example", data]

    if any(
        x.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
        for x in [*graph.input, *graph.output]
    ):
        flags += ["--precision", "f32"]

    model = FOLDER / name / "model.onnx"
    result = attempt(
        BIN / "gpipe-compile", model, "-o", program.path, *flags, target="cpu", stages=1
    )
    if result.returncode != 0:
        assert result.returncode == 1, result.stderr
        # A failure of a later pass, or of the C++ compiler, names none of these.
        parts = [*graph.input, *graph.output, *graph.initializer]
        causes = ["opset", *(node.op_type for node in graph.node), *(f"'{x.name}'" for x in parts)]
        assert any(cause in result.stderr for cause in causes), result.stderr
        raise Refused(result.stderr.strip())

    actual = program.infer(data, threads=1)
    assert actual.keys() == {output.name for output in graph.output}
    for key, array in expected_outputs(name, graph).items():
        expected = storable(array)
        assert actual[key].shape == expected.shape, key
        if name.startswith("test_bernoulli"):  # Its draws are NumPy's.
            assert set(actual[key].flat) == {0, 1}, key
        elif expected.dtype.kind == "f":
            assert actual[key].dtype.kind == "f", key
            np.testing.assert_allclose(
                actual[key], expected, **tolerances(name, array.dtype), err_msg=key
            )
        else:
            assert actual[key].dtype.kind != "f", key
            np.testing.assert_array_equal(actual[key], expected, err_msg=key)
