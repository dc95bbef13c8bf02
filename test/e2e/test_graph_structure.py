"""Functions, branches, loops, sequences, types, and the flags that fix inputs or drop outputs."""

import random

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from gpipe_reference.tools import BIN, Program, attempt, run
from graphs import Graph, assert_close, check_gradients, check_inference

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'


def parse(text, folder):
    path = folder / "model.onnx"
    onnx.save(onnx.parser.parse_model(HEADER + text), path)
    return path


def assert_as_onnx_runtime(path, data, fixed=None, **options):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    expected = dict(zip(names, session.run(names, data | (fixed or {})), strict=True))
    np.savez(path.with_name("data.npz"), **data)
    program = Program.compile(path, path.with_name("program"), stages=1, **options)
    assert_close(program.infer(path.with_name("data.npz")), expected)


def assert_refused(path, *phrases, status=1, **options):
    result = attempt(BIN / "gpipe-plan", path, **options)
    assert result.returncode == status, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def test_nested_functions_pass_attributes_and_leave_inputs_out(tmp_path):
    text = """
    main (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {
      y = local.Outer <slope = 0.3> (x)
      z = local.Inner (x)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <slope> (a) => (b) {
      limit = Constant <value = float {0.5}> ()
      x = local.Inner <alpha: float = @slope> (a, limit)
      b = Neg(x)
    }
    <domain: "local", opset_import: ["": 21]>
    Inner <alpha: float = 0.7> (a, high) => (b) {
      x = LeakyRelu <alpha: float = @alpha> (a)
      b = Clip(x, , high)
    }"""
    assert_as_onnx_runtime(parse(text, tmp_path), {"x": Graph().normal(3, 4)})


def chain_of_functions(depth, calls, last="Relu"):
    def body(level):
        op = f"local.F{level + 1}" if level < depth else last
        steps = " ".join(f"x{call + 1} = {op}(x{call})" for call in range(calls))
        return f"""<domain: "local", opset_import: ["": 21, "local": 1]>
                   F{level} (x0) => (x{calls}) {{ {steps} }}"""

    main = "main (float[2] x) => (float[2] y) { y = local.F0(x) }"
    return main + "".join(body(level) for level in range(depth + 1))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (chain_of_functions(1, 1, last="local.F0"), "calls itself"),
        (chain_of_functions(100, 1), "more than 64 calls deep"),
        (chain_of_functions(40, 2), "more than 4000000 nodes"),
        (chain_of_functions(2, 1, last="local.Mystery"), "'Mystery' of domain 'local', opset 1"),
    ],
    ids=["recursive", "deep", "exponential", "unknown"],
)
def test_runaway_functions(text, phrase, tmp_path):
    assert_refused(parse(text, tmp_path), phrase)


BRANCHES = """
main (float[N, 1, 3] x, bool[1] flag) => (float[N, 3] y) {
  y = If(flag) <
    then_branch = a () => (float[N, 3] t) <int64[1] axes = {1}> { t = Squeeze(later, axes) },
    else_branch = b () => (float[N, 3] t) { s = %s(x) t = Flatten(s) }>
  later = Exp(x)
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_only_the_branch_that_is_taken_is_imported(flag, tmp_path):
    path = parse(BRANCHES % ("StringNormalizer" if flag else "Neg"), tmp_path)
    x = Graph().normal(5, 1, 3)
    np.savez(tmp_path / "data.npz", x=x)
    program = Program.compile(path, tmp_path / "program", constant=f"flag={flag}")
    expected = (np.exp(x) if flag else -x).reshape(5, 3)
    assert_close(program.infer(tmp_path / "data.npz"), {"y": expected})


def test_a_branch_that_may_be_taken_needs_supported_ops(tmp_path):
    path = parse(BRANCHES % "StringNormalizer", tmp_path)
    assert_refused(path, "'StringNormalizer' of opset 21")
    assert_refused(path, "'StringNormalizer' of opset 21", constant="flag=0")


def loop_model(count="count", start="go", goes_on="Identity(c)", outputs="y, all"):
    """The body reads an outer name, hides one that depends on the loop, and holds a second loop."""
    return f"""
    main (float[N, 3] x) => (float[N, 3] y, float[N, ?, 3] z)
        <int64 count = {{4}}, int64 zero = {{0}}, int64 two = {{2}}, bool go = {{1}}> {{
      {outputs} = Loop({count}, {start}, x) <body = outer (int64 i, bool c, float[N, 3] z) =>
          (bool more, float[N, 3] next, float[N, 3] entry) <float half = {{0.5}}> {{
        more = {goes_on}
        step = Cast <to = 1> (i)
        moved = Loop(i, , z) <body = inner (int64 j, bool d, float[N, 3] u) =>
            (bool e, float[N, 3] v) {{ e = Identity(d) w = Mul(u, half) v = Add(w, x) }}>
        next = Sin(moved)
        entry = Add(next, step)
      }}>
      z = Transpose <perm = [1, 0, 2]> (all)
    }}"""


@pytest.mark.parametrize(
    "form",
    [{}, {"start": ""}, {"goes_on": "Less(i, two)"}, {"count": "", "goes_on": "Less(i, two)"}],
    ids=["counted", "without_condition", "ends_early", "without_count"],
)
def test_loops_are_unrolled(form, tmp_path):
    path = parse(loop_model(**form), tmp_path)
    assert_as_onnx_runtime(path, {"x": Graph().normal(5, 3)}, batch=4, micro_batches=2)


@pytest.mark.parametrize(
    ("form", "phrase"),
    [
        ({"count": "", "start": ""}, "unroll to more than 100000 nodes"),
        ({"goes_on": "Greater(z, half)"}, "condition must be known"),
        ({"count": "x"}, "must be known at compile time"),
        ({"count": "zero"}, "it never runs"),
        ({"start": "", "goes_on": "Less(i, two)"}, "implementations of ONNX disagree"),
        ({"outputs": "y, all, extra"}, "do not match those of its body"),
        ({"goes_on": "StringNormalizer(i)"}, "'StringNormalizer' of opset 21"),
    ],
)
def test_loops_that_cannot_be_unrolled(form, phrase, tmp_path):
    assert_refused(parse(loop_model(**form), tmp_path), "(Loop, opset 21)", phrase)


def test_sequences_of_known_length(tmp_path):
    g = Graph()
    first, second, third = (g.weight(g.normal(2, 3)) for _ in range(3))
    sequence = g.op("SequenceInsert", g.op("SequenceEmpty"), first)
    sequence = g.op("SequenceInsert", g.op("Identity", sequence), second, -1)
    shorter = g.op("SequenceErase", g.op("SequenceConstruct", third, first, second), 1)
    stacked = g.op("ConcatFromSequence", sequence, axis=-1, new_axis=1)
    joined = g.op("Reshape", g.op("ConcatFromSequence", shorter, axis=1), [2, 3, 2])
    length = g.op("Cast", g.op("SequenceLength", sequence), to=TensorProto.FLOAT)
    check_gradients(g.output(g.op("Mul", g.op("Add", stacked, joined), length)), tmp_path, stages=1)


def test_ops_that_import_through_their_definitions(tmp_path):
    g = Graph(opset=23)

    def t(*shape):
        return g.weight(g.normal(*shape))

    results = [g.op(op, t(2, 3)) for op in ["Celu", "Softsign", "Shrink", "ThresholdedRelu"]]
    results.append(g.op("MeanVarianceNormalization", t(2, 3, 2, 2)))
    results.append(g.op("SoftmaxCrossEntropyLoss", t(4, 3), [0, 2, 2, 1], reduction="none"))
    results.append(g.op("Attention", t(2, 4, 5, 8), t(2, 2, 5, 8), t(2, 2, 5, 8), is_causal=1))
    positions = g.input(g.random.integers(9, size=(2, 5)))
    results.append(g.op("RotaryEmbedding", t(2, 3, 5, 8), *g.normal(2, 9, 4), positions))
    flat = [g.op("Reshape", result, [-1]) for result in results]
    check_gradients(g.output(g.op("Concat", *flat, axis=0)), tmp_path, stages=1)


def test_narrow_integers_wrap_and_keep_their_types(target, tmp_path):
    g = Graph()
    for dtype in [np.int8, np.uint8, np.int16, np.uint16, np.uint32]:
        bounds = np.iinfo(dtype)
        x, y = (g.input(g.random.integers(bounds.min, bounds.max, 9, dtype)) for _ in range(2))
        wrapped = g.op("Mul", g.op("Add", x, y), y)
        g.output(wrapped, g.op("Cast", wrapped, to=TensorProto.INT64), g.op("BitwiseNot", x))
        g.output(*(g.op("Bitwise" + op, x, y) for op in ["And", "Or", "Xor"]))
    distances = np.arange(9, dtype=np.uint32) * 3
    g.output(*(g.op("BitShift", x, distances, direction=way) for way in ["LEFT", "RIGHT"]))
    g.output(g.op("Cast", x, to=TensorProto.INT8))
    check_inference(g, tmp_path, target=target, stages=1)


def test_quantisation(tmp_path):
    g = Graph()
    x = g.input(g.normal(3, 6) * 40)
    for scale, zero, attributes in [
        (0.25, np.uint8(100), {}),
        ([0.5, 2.0, 0.1], np.array([3, -4, 0], np.int8), {"axis": 0}),
        (np.abs(g.normal(3, 2)), np.ones((3, 2), np.int16), {"axis": 1, "block_size": 4}),
    ]:
        steps = g.op("QuantizeLinear", x, scale, zero, **attributes)
        g.output(steps, g.op("DequantizeLinear", steps, scale, zero, **attributes))
    check_inference(g.output(*g.op("DynamicQuantizeLinear", x, outputs=3)), tmp_path, stages=1)


def test_a_value_that_does_not_fit_a_narrow_input(tmp_path):
    g = Graph()
    model, data = g.output(g.op("Abs", g.input(np.zeros(2, np.int8), "x"))).save(tmp_path)
    np.savez(data, x=[1, 300])
    program = Program.compile(model, tmp_path / "program")
    result = attempt(program.path, "infer", data=data, output=tmp_path / "out.npz")
    assert result.returncode == 1
    assert "it holds 300, which does not fit int8" in result.stderr


@pytest.mark.parametrize("element", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_model_in_16_bits_infers_trains_and_exports(element, tmp_path):
    dtype, g = helper.tensor_dtype_to_np_dtype(element), Graph()
    x, weight = g.normal(8, 4).astype(dtype), g.normal(4, 3).astype(dtype)
    g.output(g.op("Tanh", g.op("MatMul", g.batched(x, "x"), g.weight(weight, "w"))))
    exact = np.tanh(x.astype("f") @ weight.astype("f"))
    np.savez(tmp_path / "data.npz", x=x.astype("f"), labels=-exact)

    outputs = []
    for raw in [True, False]:
        model = g.model()
        if not raw:  # Its bits are then in the field for int32.
            model.graph.initializer[0].CopyFrom(helper.make_tensor("w", element, [4, 3], weight))
        onnx.save(model, tmp_path / "model.onnx")
        program = Program.compile(tmp_path / "model.onnx", tmp_path / "p", loss="mse", stages=1)
        outputs += program.infer(tmp_path / "data.npz").values()
    np.testing.assert_array_equal(*outputs)
    np.testing.assert_allclose(outputs[0], exact, atol=0.01)
    assert outputs[0].dtype == (np.float16 if element == TensorProto.FLOAT16 else np.float32)

    log = program.train_log(tmp_path / "data.npz", steps=20, lr=0.1, checkpoint=tmp_path / "tuned")
    assert log[-1]["loss"] < log[0]["loss"] / 2
    assert ("loss_scale" in log[0]) == (element == TensorProto.FLOAT16)
    run(
        BIN / "gpipe-export",
        tmp_path / "model.onnx",
        tmp_path / "tuned",
        "-o",
        tmp_path / "new.onnx",
    )
    tuned = numpy_helper.to_array(onnx.load(tmp_path / "new.onnx").graph.initializer[0])
    assert tuned.dtype == dtype
    loss = np.square(np.tanh(x.astype("f") @ tuned.astype("f")) + exact).mean()
    assert loss < log[0]["loss"] / 2


RESHAPER = """
main (float[N, 6] x, int64[3] shape, float[N, 1, 1] gain) => (float[N, A, B] y) {
  r = Reshape(x, shape)
  y = Mul(r, gain)
}"""


def test_constants_come_from_text_or_files(tmp_path):
    path, data = parse(RESHAPER, tmp_path), {"x": Graph().normal(5, 6)}
    fixed = {"shape": np.array([-1, 2, 3]), "gain": np.full((5, 1, 1), 2.5, "f")}
    np.save(tmp_path / "a=b.npy", fixed["shape"].astype(np.int32))
    for shape in ["-1,2,3", tmp_path / "a=b.npy"]:
        assert_as_onnx_runtime(path, data, fixed, constant=[f"shape={shape}", "gain=2.5"])


@pytest.mark.parametrize(
    ("options", "status", "phrase"),
    [
        ({"constant": "shape"}, 2, "NAME=VALUE"),
        ({"constant": "size=3"}, 1, "names none of the model's inputs: 'x', 'shape', 'gain'"),
        ({"constant": "shape=1.5"}, 1, "'1.5' is not a whole number"),
        ({"constant": "shape=1,2"}, 1, "has shape [2], and the model takes [3]"),
        ({"constant": "shape=missing.npy"}, 1, "missing.npy"),
        ({"outputs": "z*"}, 1, "matches none of the model's outputs: 'y'"),
    ],
)
def test_wrong_flags(options, status, phrase, tmp_path):
    assert_refused(parse(RESHAPER, tmp_path), phrase, status=status, **options)


def test_dropped_outputs_take_their_ops_and_inputs_with_them(tmp_path):
    g = Graph()
    kept = g.op("Relu", g.batched(g.normal(3, 2), "x"))
    model, data = g.output(g.op("StringNormalizer", g.batched(g.normal(3), "other")), kept).save(
        tmp_path
    )
    np.savez(data, x=g.data["x"])
    program = Program.compile(model, tmp_path / "program", outputs="Relu*")
    assert_close(program.infer(data), {kept: np.maximum(g.data["x"], 0)})
    assert_refused(model, "--pool needs", outputs="Relu*", pool="mean")


def test_shuffled_nodes_empty_names_and_weights_among_the_inputs(tmp_path):
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(3, 4)), g.weight(g.normal(4, 4), "w"))
    g.nodes.append(helper.make_node("Dropout", [x], ["dropped", ""]))
    g.output(g.op("Unsqueeze", g.op("Clip", "dropped", "", 0.3), [-1, 3, 1]))
    expected = g.expected()
    g.inputs.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [4, 4]))
    random.Random(0).shuffle(g.nodes)
    model, data = g.save(tmp_path)
    assert_close(Program.compile(model, tmp_path / "program").infer(data), expected)


def test_a_model_cache_of_links_with_data_beyond_4_gib(tmp_path):
    g, offset = Graph(), 5 << 30
    weight = g.normal(4, 3)
    g.output(g.op("MatMul", g.batched(g.normal(2, 4)), g.weight(weight)))
    model, (_, data) = g.model(), g.save(tmp_path)
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, "model.onnx_data", offset, length=0)
    tensor.ClearField("raw_data")

    for folder in ["blobs", "snapshot"]:
        (tmp_path / folder).mkdir()
    (tmp_path / "blobs" / "1").write_bytes(model.SerializeToString())
    with (tmp_path / "blobs" / "2").open("wb") as sparse:
        sparse.seek(offset)
        sparse.write(weight.tobytes())
    (tmp_path / "snapshot" / "model.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot" / "model.onnx_data").symlink_to("../blobs/2")
    program = Program.compile(tmp_path / "snapshot" / "model.onnx", tmp_path / "program")
    assert_close(program.infer(data), g.expected())


def test_narrow_integers_wrap_behind_a_view(tmp_path):
    g = Graph()
    start, added = g.input(np.array([[250, 1]], np.uint8)), np.array([[10]], np.uint8)
    total = g.op("ScatterElements", start, [[0]], added, axis=1, reduction="add")
    g.output(g.op("Cast", total, to=onnx.TensorProto.INT32))
    check_inference(g, tmp_path)
