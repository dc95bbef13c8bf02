"""Bad models, flags and data get one error that names the cause, and leave no file behind."""

import io
import os
import signal
import subprocess
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy

from gpipe_reference.tools import BIN, Program, attempt
from graphs import Graph, assert_close, check_gradients
from helpers import assert_refused


def embedder():
    g = Graph()
    tokens = g.input(g.random.integers(9, size=(6, 4)), "tokens", ["batch", "length"])
    rows = g.op("Gather", g.weight(g.normal(9, 5), "table"), tokens, name="lookup")
    scale = g.batched(g.normal(6, 1, 1), "scale")
    return g.output(g.op("MatMul", g.op("Mul", rows, scale), g.weight(g.normal(5, 3), "head")))


def assert_not_compiled(folder, *phrases, flags=("--dim", "length=4"), status=1):
    (folder / "program").write_text("an earlier program, which must survive")
    command = [BIN / "gpipe-compile", folder / "model.onnx", "-o", folder / "program", *flags]
    assert_refused(folder, command, *phrases, status=status)


@pytest.mark.parametrize(
    ("contents", "phrase"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b"just some text\n", "not an ONNX model"),
        (b"PK\3\4 and so on", "PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_not_a_model(contents, phrase, tmp_path):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    assert_not_compiled(tmp_path, "model.onnx", phrase)


def test_a_model_cut_short_anywhere(tmp_path):
    whole = embedder().model().SerializeToString()
    for length in [*range(1, len(whole), 23), len(whole) - 6, len(whole) - 1]:
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        assert_not_compiled(tmp_path, "model.onnx", "truncated")


def test_a_damaged_model_never_crashes_the_compiler(tmp_path):
    whole, random = embedder().model().SerializeToString(), np.random.default_rng(0)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(128)
        (tmp_path / "model.onnx").write_bytes(damaged)
        result = attempt(BIN / "gpipe-plan", tmp_path / "model.onnx", dim="length=4", loss="mse")
        assert result.returncode in (0, 1), result.stderr


def test_a_weight_with_the_name_of_a_result(tmp_path):
    g = Graph()
    g.output(g.op("Relu", g.weight(g.normal(2), "Relu0_0"))).save(tmp_path)
    assert_not_compiled(tmp_path, "'Relu0_0' names both a weight and a node's output", flags=())


def test_all_unsupported_ops_are_listed(tmp_path):
    g = Graph()
    first = g.op("StringNormalizer", g.input(g.normal(2, 2)), name="places")
    g.output(g.op("Mystery", first, domain="com.example", name="second")).save(tmp_path)
    phrases = [
        "'StringNormalizer' of opset 21, in node 'places'",
        "'Mystery' of domain 'com.example'",
    ]
    assert_not_compiled(tmp_path, *phrases, flags=())


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda g, x: g.op("Add", x, g.normal(5)), "[2, 3] and [5] do not broadcast"),
        (lambda g, x: g.op("Add", x, 1), "different element types"),
        (lambda g, x: g.op("MatMul", x, x), "cannot multiply [2, 3] by [2, 3]"),
        (lambda g, x: g.op("Reshape", x, [4, -1]), "cannot reshape [2, 3] to [4, -1]"),
        (lambda g, x: g.op("Reshape", x, g.input(np.array([3, 2]))), "known at compile time"),
        (lambda g, x: g.op("Softmax", x, axis=2), "axis 2 is out of range"),
        (lambda g, x: g.op("Gather", x, 2), "index 2 is out of range"),
        (lambda g, x: g.op("Expand", x, [2**40, 2**40, 1, 1]), "too large"),
        (lambda g, x: g.op("Conv", x, x), "rank of at least 3"),
        (lambda g, x: g.op("Cast", x, to=onnx.TensorProto.STRING), "STRING is not supported"),
        (lambda g, x: g.op("Add", x, "nowhere"), "nothing in the graph defines 'nowhere'"),
        (lambda g, x: g.op("Add", x, "Add0_0"), "cycle"),
    ],
)
def test_a_malformed_node_is_named(build, phrase, tmp_path):
    g = Graph()
    g.output(build(g, g.input(g.normal(2, 3)))).save(tmp_path)
    assert_not_compiled(tmp_path, f"node '{g.nodes[-1].name}'", phrase, flags=())


@pytest.mark.parametrize(
    ("location", "length", "phrase"),
    [
        ("gone.bin", 240, "No such file"),
        ("weights.bin", 100, "cut short"),
        ("../weights.bin", 240, "outside the model's folder"),
        ("/weights.bin", 240, "outside the model's folder"),
    ],
)
def test_bad_external_data(location, length, phrase, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        embedder().model(),
        path,
        save_as_external_data=True,
        size_threshold=0,
        location="weights.bin",
    )
    os.truncate(tmp_path / "weights.bin", length)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())

    assert_not_compiled(tmp_path, "tensor 'head'", phrase)
    assert attempt(BIN / "gpipe-plan", path, dim="length=4").returncode == 0


@pytest.mark.parametrize(
    ("flags", "phrase", "status"),
    [
        ("", "add --dim length=N", 1),
        ("--dim lenght=4", "'lenght', which no input has", 1),
        ("--dim length=4 --stages 4", "cannot fill 4 stages", 1),
        ("--dim length=4 --loss mse --freeze *", "nothing to train", 1),
        ("--dim length=4 --freeze tabel", "'tabel' matches no", 1),
        ("--dim length=4 --plan missing/plan.json", "folder does not exist", 1),
        ("--dim length", "NAME=N", 2),
        ("--dim length=4 --batch 2 --micro-batches 3", "cannot make 3 micro-batches", 2),
        ("--stages 0", "--stages", 2),
        ("--dim length=4 --schedule sometimes", "--schedule", 2),
        ("--colour", "--colour", 2),
    ],
)
def test_bad_flags(flags, phrase, status, tmp_path):
    embedder().save(tmp_path)
    assert_not_compiled(tmp_path, phrase, flags=flags.split(), status=status)


def test_the_model_is_never_overwritten(tmp_path):
    model, _ = embedder().save(tmp_path)
    command = [BIN / "gpipe-compile", model, "-o", model, "--dim", "length=4"]
    assert_refused(tmp_path, command, "would destroy an input", status=2)
    command = [BIN / "gpipe-translate", "--import-onnx", model, "-o", model, "--dim", "length=4"]
    assert_refused(tmp_path, command, "would destroy an input", status=2)

    external = {"save_as_external_data": True, "size_threshold": 0, "location": "model.weights"}
    onnx.save(embedder().model(), model, **external)
    for output in (["-o", tmp_path / "model"], ["--plan", tmp_path / "model.weights"]):
        command = [BIN / "gpipe-compile", model, "--dim", "length=4", "--emit", tmp_path / "out"]
        assert_refused(tmp_path, [*command, *output], "would destroy an input", status=2)


def test_a_program_may_be_named_after_a_keyword(tmp_path, monkeypatch):
    model, data = embedder().save(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1f1b").write_text("an earlier program")
    program = Program.compile(model, tmp_path / "1f1b", example=data, loss="mse", schedule="1f1b")
    assert "1f1b" in program.call("info")


def test_an_interrupted_compiler_leaves_nothing(tmp_path):
    model, data = embedder().save(tmp_path)
    command = [BIN / "gpipe-compile", model, "-o", tmp_path / "program", "--example", data]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()  # The plan comes while the files are being written.
        process.terminate()
        status = process.wait(timeout=60)
    written = {path.name for path in tmp_path.iterdir()} - {model.name, data.name}
    assert status in (0, -signal.SIGTERM)
    assert written in (set(), {"program", "program.weights"})


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model, _ = embedder().save(folder)
    return Program.compile(
        model, folder / "program", dim="length=4", loss="cross-entropy", stages=2, batch=4
    )


def assert_not_inferred(program, data, *phrases):
    output = data.with_name("out.npz")
    assert_refused(
        data.parent, [program.path, "infer", "--data", data, "--output", output], *phrases
    )


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"tokens": None, "tokenz": np.zeros(3)}, "no array 'tokens'; it has 'scale', 'tokenz'"),
        ({"tokens": np.zeros((6, 5), int)}, "shape [6, 5], and the program takes [samples, 4]"),
        ({"tokens": np.zeros(6, int)}, "shape [6], and the program takes [samples, 4]"),
        ({"tokens": np.zeros((5, 4), int)}, "samples, and array"),
        ({"tokens": np.zeros((6, 4), np.float32)}, "type float32, and int64 is needed"),
        ({"scale": np.zeros((6, 1, 1), int)}, "type int64, and float32 is needed"),
        ({"scale": np.full((6, 1, 1), 1e300)}, "does not fit float32"),
        ({"tokens": np.array([[1], [2, 3]], object)}, "pickled"),
        ({"tokens": np.array([["a"] * 4] * 6)}, "not a real number"),
        ({"tokens": np.zeros((0, 4), int), "scale": np.zeros((0, 1, 1))}, "holds no samples"),
        ({"tokens": np.arange(24).reshape(6, 4) // 2}, "out of range for node 'lookup'"),
    ],
)
def test_bad_arrays(program, change, phrase, tmp_path):
    arrays = {
        name: array for name, array in (embedder().data | change).items() if array is not None
    }
    np.savez(tmp_path / "data.npz", **arrays)
    assert_not_inferred(program, tmp_path / "data.npz", phrase)


@pytest.mark.parametrize(
    ("labels", "phrase"), [({}, "no array 'labels'"), ({"labels": np.full((6, 4), 3)}, "label 3")]
)
def test_bad_labels(program, labels, phrase, tmp_path):
    _, data = embedder().save(tmp_path, **labels)
    command = [program.path, "train", "--data", data, "--steps", 1]
    assert_refused(
        tmp_path, [*command, "--log", tmp_path / "log", "--checkpoint", tmp_path / "saved"], phrase
    )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_data_is_refused_or_harmless(program, save, tmp_path):
    g, data, random = embedder(), tmp_path / "data.npz", np.random.default_rng(0)
    save(data, **g.data)
    whole, expected = data.read_bytes(), g.expected()
    for length in range(0, len(whole), 97):
        data.write_bytes(whole[:length])
        assert_not_inferred(program, data, "data.npz")
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        data.write_bytes(damaged)
        result = attempt(program.path, "infer", data=data, output=tmp_path / "out.npz")
        assert result.returncode in (0, 1)
        if result.returncode == 0:
            assert_close(dict(np.load(tmp_path / "out.npz")), expected)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda file: file[:-1], "cut short"),
        (lambda file: file + b"\0", "belong to no tensor"),
        # The header's last space becomes data, and every number shifts by a byte.
        (lambda file: bytes([file[0] - 1]) + file[1:], "belong to no tensor"),
        (lambda file: file.replace(b'"spare"', b'"scale"'), "one name twice"),
        (lambda file: file.replace(b"[216,240]", b"[192,216]"), "overlaps another"),
        (lambda file: file.replace(b"[216,240]", b"[240,216]"), "malformed"),
    ],
)
def test_safetensors_that_its_own_library_refuses(damage, phrase, program, tmp_path):
    arrays = embedder().data
    whole = safetensors.numpy.save(arrays | {"spare": -arrays["scale"]})
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load(damage(whole))
    data = tmp_path / "data.safetensors"
    data.write_bytes(damage(whole))
    command = [program.path, "infer", "--data", data, "--output", tmp_path / "out.npz"]
    assert_refused(tmp_path, command, "data.safetensors", phrase)


def test_data_reads_the_same_however_it_was_saved(program, tmp_path):
    g = embedder()
    tokens, scale = g.data["tokens"], g.data["scale"]
    np.savez(
        tmp_path / "odd.npz",
        tokens=np.asfortranarray(tokens.astype(">i4")),
        scale=scale.astype(float),
        notes=np.array([{"unused": "and pickled"}]),
    )
    safetensors.numpy.save_file(g.data, tmp_path / "data.safetensors")
    (tmp_path / "folder").mkdir()
    with zipfile.ZipFile(tmp_path / "large.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in g.data.items():
            np.save(tmp_path / "folder" / name, array)
            np.lib.format.write_array(stream := io.BytesIO(), array, version=(2, 0))
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                member.write(stream.getvalue())
    for name in ["odd.npz", "data.safetensors", "folder", "large.npz"]:
        assert_close(program.infer(tmp_path / name), g.expected())


def test_a_result_that_cannot_be_printed_is_an_error(program, tmp_path):
    _, data = embedder().save(tmp_path, labels=np.zeros((6, 4), int))
    with open("/dev/full", "w") as full:
        command = [program.path, "eval", "--data", data]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "standard output" in result.stderr


def test_the_data_is_never_overwritten(program, tmp_path):
    _, data = embedder().save(tmp_path)
    command = [program.path, "infer", "--data", data, "--output", data]
    assert_refused(tmp_path, command, "would destroy an input", status=2)


def test_wrong_weights(program, tmp_path):
    _, data = embedder().save(tmp_path)
    weights = program.initial_weights() | {"head": np.zeros((3, 5), np.float32)}
    safetensors.numpy.save_file(weights, tmp_path / "wrong.safetensors")
    safetensors.numpy.save_file(weights, tmp_path / "later.safetensors", {"gpipe_version": "2"})
    command = [program.path, "infer", "--data", data, "--output", tmp_path / "out.npz", "--weights"]
    assert_refused(tmp_path, [*command, tmp_path / "wrong.safetensors"], "'head'", "float32[5, 3]")
    assert_refused(tmp_path, [*command, tmp_path / "later.safetensors"], "a later gpipe")
    assert_refused(tmp_path, [*command, tmp_path], "not a checkpoint")


@pytest.mark.parametrize(
    "words", ["", "fly", "infer", "train --data x", "train --data x --steps 1 --resume"]
)
def test_wrong_usage_of_a_program(program, words, tmp_path):
    assert_refused(tmp_path, [program.path, *words.split()], status=2)


def test_names_stay_text(target, tmp_path):
    odd = 'a/b:c "q" \\\n*/ ??/ %s {0} é字 \\'
    g = Graph()
    x = g.op(
        "Gather", g.weight(g.normal(4, 3), odd + "w"), g.batched(np.arange(4), odd + "x"), name=odd
    )
    g.output(g.op("MatMul", x, g.weight(g.normal(3, 2), "a-b"), name=odd + "m"))
    g.nodes[-1].output[0] = g.outputs[0].name = odd + "y"
    folder = tmp_path / "a 'folder' $(name); here"
    folder.mkdir()
    check_gradients(g, folder, target=target, stages=2, plan=folder / "plan.json")
