"""Data gives the same result however it was saved, and memory does not grow with it."""

import ctypes
import io
import mmap
import os
import struct
import subprocess
import time
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from gpipe_reference.launching import Launched, find_mpirun
from gpipe_reference.limits import MB, peak_memory
from gpipe_reference.tools import Program, attempt, flags
from graphs import Graph


def negation(folder, example, **options):
    g = Graph()
    model, _ = g.output(g.op("Neg", g.batched(example, "x"))).save(folder)
    return Program.compile(model, folder / "program", **{"stages": 1, "batch": 4, **options})


def read_back(program, data):
    (output,) = program.infer(data, threads=1).values()
    return -output


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    g, folder = Graph(), tmp_path_factory.mktemp("classifier")
    x = g.op("Add", g.batched(g.normal(23, 5), "x"), g.input(g.normal(5), "shift"))
    g.output(g.op("MatMul", x, g.weight(g.normal(5, 3))))
    labels = g.random.integers(3, size=23)
    model, data = g.save(folder, labels=labels)
    program = Program.compile(model, folder / "program", loss="cross-entropy", stages=1, batch=4)
    program.arrays, program.data = g.data | {"labels": labels}, data
    return program


def rows(arrays, start, end):
    return {name: x if name == "shift" else x[start:end] for name, x in arrays.items()}


def save_folder(folder, arrays):
    folder.mkdir(parents=True)
    for name, array in arrays.items():
        np.save(folder / name, array)


@pytest.mark.parametrize("shape", [(1031, 3, 700), (3, 37, 1, 29, 1100), (5,), (2, 1)], ids=str)
def test_any_order_and_width_gives_the_same_elements(shape, tmp_path):
    x = Graph().normal(*shape)
    program = negation(tmp_path, x[:1])
    for save, dtype in [(np.savez, "<f4"), (np.savez, ">f8")]:
        save(tmp_path / "odd.npz", x=np.asfortranarray(x.astype(dtype)))
        np.testing.assert_array_equal(read_back(program, tmp_path / "odd.npz"), x)


def test_shards_train_as_one_file_does(classifier, tmp_path):
    arrays, options = classifier.arrays, {"epochs": 2, "lr": 0.1, "seed": 5, "threads": 1}
    expected = classifier.train(classifier.data, **options)
    (tmp_path / "files").mkdir()
    narrow = arrays | {"labels": arrays["labels"].astype(np.uint8), "x": arrays["x"].astype(float)}
    np.savez_compressed(tmp_path / "files/part-2.npz", **rows(narrow, 0, 6))
    np.savez(tmp_path / "files/part-9.npz", **rows(arrays, 6, 6))
    safetensors.numpy.save_file(rows(arrays, 6, 7), tmp_path / "files/part-10.safetensors")
    np.savez(tmp_path / "files/part-11.npz", **rows(arrays, 7, 23))
    (tmp_path / "files/._part-2.npz").write_text("what macOS leaves beside a file")
    (tmp_path / "files/README").write_text("notes")
    save_folder(tmp_path / "folders/9", rows(arrays, 0, 9))
    save_folder(tmp_path / "folders/10", rows(arrays, 9, 23))
    named = [tmp_path / "folders/9", tmp_path / "folders/10"]
    for data in (tmp_path / "files", tmp_path / "folders", named):
        assert classifier.train(data, **options) == expected

    whole, joined = classifier.infer(classifier.data), classifier.infer(tmp_path / "files")
    np.testing.assert_array_equal(*whole.values(), *joined.values())
    result = attempt(
        classifier.path, "infer", data=tmp_path / "files", output=tmp_path / "files/part-9.npz"
    )
    assert "would destroy an input" in result.stderr


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"labels": np.full(3, 7)}, "array 'labels' of '{}' holds the label 7"),
        (
            {"labels": np.full(3, 2**63, np.uint64)},
            "'labels' of '{}': it holds 9223372036854775808",
        ),
        ({"labels": np.zeros(2, int)}, "of '{}' has"),
        ({"x": np.array([[1.0], [1.0, 2.0], []], object)}, "'x' of '{}': it holds pickled"),
        ({"shift": np.zeros(5, np.float32)}, "'shift' has no axis of samples"),
    ],
)
def test_a_fault_in_the_last_shard_is_named_before_any_step(classifier, change, phrase, tmp_path):
    np.savez(tmp_path / "a.npz", **rows(classifier.arrays, 0, 20))
    np.savez(tmp_path / "b.npz", **rows(classifier.arrays, 20, 23) | change)
    result = attempt(classifier.path, "train", data=tmp_path, steps=1, no_shuffle=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert phrase.format(tmp_path / "b.npz") in result.stderr


@pytest.mark.skipif(not find_mpirun(), reason="gpipe was built without MPI")
def test_launched_processes_check_a_late_shard_before_the_first_step(classifier, tmp_path):
    model, shards = classifier.data.with_name("model.onnx"), tmp_path / "shards"
    options = {"loss": "cross-entropy", "stages": 1, "replicas": 2, "batch": 4}
    launched = Launched(Program.compile(model, tmp_path / "program", **options).path, 2)
    save_folder(shards / "0", rows(classifier.arrays, 0, 20))
    save_folder(shards / "1", rows(classifier.arrays, 20, 23) | {"labels": np.full(3, 7)})
    with pytest.raises(RuntimeError, match="shards/1' holds the label 7 in sample 0"):
        launched.train(shards, steps=1, no_shuffle=True, threads=1)


def test_each_shard_is_padded_from_its_own_length(tmp_path):
    g = Graph()
    tokens = g.random.integers(1, 9, size=(5, 6))
    x = g.op("Mul", g.batched(tokens, "input_ids"), g.batched(tokens * 0 + 1, "attention_mask"))
    model, _ = g.output(g.op("Neg", x)).save(tmp_path)
    (shards := tmp_path / "shards").mkdir()
    np.savez(shards / "0.npz", input_ids=tokens[:2], attention_mask=np.ones((2, 6), bool))
    np.savez(shards / "1.npz", input_ids=tokens[2:, :4], attention_mask=np.ones((3, 4), bool))
    program = Program.compile(model, tmp_path / "program", stages=1, batch=4, example=shards)
    tokens[2:, 4:] = 0
    np.testing.assert_array_equal(read_back(program, shards), tokens)


def test_a_safetensors_header_whose_length_spells_pk(classifier, tmp_path):
    whole = safetensors.numpy.save(classifier.arrays)
    (length,), longer = struct.unpack_from("<Q", whole), int.from_bytes(b"PK", "little")
    header = struct.pack("<Q", longer) + whole[8 : 8 + length].ljust(longer)
    (tmp_path / "data.safetensors").write_bytes(header + whole[8 + length :])
    reports = [
        classifier.call("eval", data=x) for x in (classifier.data, tmp_path / "data.safetensors")
    ]
    assert reports[0] == reports[1]


def test_an_array_beyond_4_gib_of_an_archive(tmp_path):
    """What comes before it is a hole, which takes no room."""
    x, stream = Graph().normal(6, 3), io.BytesIO()
    np.save(stream, x)
    with (tmp_path / "far.npz").open("wb") as file:
        np.savez(file, unused=x)
        file.seek(5 << 30)
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("x.npy", stream.getvalue())
            assert archive.getinfo("x.npy").header_offset > 1 << 32
    np.testing.assert_array_equal(read_back(negation(tmp_path, x), tmp_path / "far.npz"), x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_over_4_gib(save, pytestconfig, tmp_path):
    if not pytestconfig.getoption("large_files"):
        pytest.skip("needs --large-files")
    samples, width = 4200, 1 << 18
    x = np.broadcast_to(np.arange(samples, dtype=np.float32)[:, None], (samples, width))
    save(tmp_path / "large.npz", x=x)
    program, output = negation(tmp_path, x[:1]), tmp_path / "out.npz"
    peak = peak_memory(program.path, "infer", data=tmp_path / "large.npz", output=output, threads=1)
    print(f"{x.nbytes / MB:.0f} MB in and out, with a peak of {peak / MB:.0f} MB")
    assert peak < 150 * MB
    with zipfile.ZipFile(output) as archive, archive.open(archive.namelist()[0]) as member:
        np.lib.format.read_magic(member)
        assert np.lib.format.read_array_header_1_0(member)[0] == x.shape
        for sample in range(samples):
            assert (np.frombuffer(member.read(4 * width), np.float32) == -sample).all()
    for path in tmp_path.glob("*.npz"):
        path.unlink()


def test_decoded_data_does_not_pile_up(tmp_path):
    x = np.zeros((1200, 1 << 14), np.float32)
    program = negation(tmp_path, x[:1])
    np.savez(tmp_path / "few.npz", x=x[:4])
    np.savez_compressed(tmp_path / "odd.npz", x=np.asfortranarray(x.astype(">f8")))
    (tmp_path / "shards").mkdir()
    np.savez_compressed(tmp_path / "shards/0.npz", x=x[:8])
    for number in range(1, 150):
        os.link(tmp_path / "shards/0.npz", tmp_path / f"shards/{number}.npz")
    few, *many = (
        peak_memory(
            program.path, "infer", data=tmp_path / name, output=tmp_path / "out.npz", threads=1
        )
        for name in ("few.npz", "odd.npz", "shards")
    )
    print(f"peaks of {few / MB:.0f} MB, and {[round(peak / MB) for peak in many]} MB")
    assert max(many) - few < 50 * MB


def cached_pages(path):
    with path.open("rb") as file:
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
    address, size = ctypes.c_void_p(mapping.ctypes.data), ctypes.c_size_t(mapping.size)
    assert ctypes.CDLL(None).mincore(address, size, ctypes.c_void_p(pages.ctypes.data)) == 0
    return pages & 1 == 1


def test_the_next_batch_is_read_ahead(tmp_path):
    samples, width = 64, 1 << 18
    g = Graph()
    x = g.op("ReduceMax", g.batched(g.normal(1, width), "x"), [1])
    model, _ = g.output(g.op("Mul", x, g.weight(np.ones((1, 2), np.float32)))).save(tmp_path)
    options = {"loss": "mse", "stages": 1, "batch": 1, "unfreeze": "*"}
    program = Program.compile(model, tmp_path / "program", **options)
    x = np.repeat(np.arange(samples, dtype=np.float32)[:, None], width, 1)
    save_folder(data := tmp_path / "data", {"x": x, "labels": np.zeros((samples, 2), np.float32)})
    order = np.sqrt(program.train(data, steps=9, lr=0, threads=1)).round().astype(int)
    # The system itself reads some way around any page that is touched.
    step = max(range(1, 9), key=lambda n: np.abs(np.append(order[:n], 0) - order[n]).min())
    with (data / "x.npy").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(data / "x.npy").any():
        pytest.skip("this file system keeps its files in memory")
    program.train(data, steps=step, lr=0, threads=1)
    for _ in range(500):
        cached = cached_pages(data / "x.npy")[:-1].reshape(samples, -1).all(1)
        if cached[order[step]]:
            break
        time.sleep(0.01)
    assert cached[order[step]]


def test_data_that_is_cut_short_during_a_run(classifier, tmp_path):
    np.savez(tmp_path / "data.npz", **classifier.arrays)
    words = [classifier.path, "train", *flags(data=tmp_path / "data.npz", steps=10**9, threads=1)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            os.truncate(tmp_path / "data.npz", 0)
            message = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert process.returncode == 1
    assert "data.npz' has changed while in use" in message
