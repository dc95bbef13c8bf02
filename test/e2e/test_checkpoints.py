"""A run survives a crash, a full disk and a damaged file, and resumes under any plan."""

import json
import resource
import shutil
import subprocess
import time
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, flags, run
from graphs import Graph, assert_close
from helpers import needs_namespaces
from runs import SAMPLES, bits_of, compile_layers, contents_of, losses_in, manifest_of, train

VERSION_1 = Path(__file__).parent / "data" / "checkpoint-v1"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_layers(tmp_path_factory.mktemp("layers"))


@pytest.fixture(scope="module")
def six_steps(program):
    folder = program.path.with_name("six")
    train(program, folder, steps=6, checkpoint_every=1)
    return folder


@pytest.fixture
def saved(six_steps, tmp_path):
    return shutil.copytree(six_steps, tmp_path / "saved")


def test_the_last_few_are_kept_with_their_checksums(program, saved):
    names = ["checkpoint.json", "earlier", "optimizer-6.safetensors", "weights-6.safetensors"]
    assert sorted(path.name for path in saved.iterdir()) == names
    earlier = sorted((saved / "earlier").iterdir())
    assert [manifest_of(folder)["step"] for folder in earlier] == [4, 5]
    for folder in (*earlier, saved):
        manifest = manifest_of(folder)
        for name, entry in manifest["files"].items():
            contents = (folder / name).read_bytes()
            assert entry == {"bytes": len(contents), "crc32": zlib.crc32(contents)}
        checksum = manifest.pop("crc32")
        assert checksum == zlib.crc32(
            json.dumps(manifest, sort_keys=True, separators=",:").encode()
        )
    assert manifest["data"] == {"samples": SAMPLES, "epoch": 2, "offset": 0, "order": "tabulated"}
    program.call("eval", data=program.options["data"], weights=earlier[0])

    (saved / "weights-1.safetensors").write_text("the user's own copy")
    train(program, saved, steps=7, resume=True, checkpoint_keep=1)
    names = [
        "checkpoint.json",
        "optimizer-7.safetensors",
        "weights-1.safetensors",
        "weights-7.safetensors",
    ]
    assert sorted(path.name for path in saved.iterdir()) == names


def test_the_seed_and_the_order_come_from_the_checkpoint(program, tmp_path):
    for name, options in {
        "shuffled": {"seed": 9},
        "stored": {"seed": 4, "no_shuffle": True},
    }.items():
        train(program, tmp_path / name, steps=7, **options)
        train(program, tmp_path / name / "resumed", steps=2, **options)
        assert train(program, tmp_path / name / "resumed", steps=7, resume=True) == ""
        assert bits_of(tmp_path / name / "resumed") == bits_of(tmp_path / name)

    warning = train(program, tmp_path / name, steps=8, resume=True, lr=0.5)
    assert "trained with '--lr 0.01', and this run has '--lr 0.5'" in warning


def test_another_batch_goes_on_from_the_same_sample(program, tmp_path):
    train(program, tmp_path / "saved", steps=4)
    smaller = compile_layers(tmp_path, batch=4, micro_batches=2)
    train(smaller, tmp_path / "saved", epochs=2, resume=True)
    manifest = manifest_of(tmp_path / "saved")
    # The second epoch had 13 samples left.
    assert (manifest["step"], manifest["data"]["epoch"], manifest["data"]["offset"]) == (8, 2, 0)


@pytest.mark.parametrize(
    "plan",
    [
        {"stages": 3, "schedule": "gpipe"},
        {"replicas": 2, "micro_batches": 2, "shard_optimizer": True},
        pytest.param({"target": "cuda-emulated"}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_run_passes_to_another_plan_and_back(program, six_steps, plan, tmp_path):
    other, saved = compile_layers(tmp_path, **plan), tmp_path / "saved"
    for each, steps in [(program, 2), (other, 4), (program, 6)]:
        assert train(each, saved, steps=steps, resume=True) == ""
    # Replicas and the other target add in another order.
    assert_close(
        checkpoint_weights(saved), checkpoint_weights(six_steps), 0 if "stages" in plan else 1e-4
    )


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[-5] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, Path.unlink, lambda x: x.write_bytes(x.read_bytes()[:99])]
)
@pytest.mark.parametrize(
    "name", ["checkpoint.json", "weights-6.safetensors", "optimizer-6.safetensors"]
)
def test_a_damaged_file_is_named_and_the_previous_used(program, six_steps, saved, name, damage):
    damage(saved / name)
    result = attempt(program.path, "eval", data=program.options["data"], weights=saved)
    assert result.returncode == 0
    assert (name in result.stderr) == (not name.startswith("optimizer"))

    warning = train(program, saved, steps=6, resume=True)
    assert f"'{saved / name}'" in warning
    assert "using the checkpoint of step 5" in warning
    assert bits_of(saved) == bits_of(six_steps)
    assert train(program, saved, steps=6, resume=True) == ""


def assert_not_resumed(program, folder, *phrases):
    before = contents_of(folder)
    error = train(program, folder, status=1, steps=9, resume=True)
    assert all(phrase in error for phrase in phrases), error
    assert contents_of(folder) == before


def test_a_run_never_starts_afresh_over_checkpoints_that_it_cannot_read(program, saved):
    for path in saved.rglob("weights-*"):
        flip_a_bit(path)
    assert_not_resumed(program, saved, "weights-4", "weights-6", "no checkpoint that is whole")
    (saved / "checkpoint.json").write_text(json.dumps(manifest_of(saved) | {"version": 3}))
    assert_not_resumed(program, saved, "a later gpipe")
    assert "a later gpipe" in train(program, saved, status=1, steps=1)


@pytest.mark.parametrize("change", [{"activation": "Sigmoid"}, {"layers": 3}], ids=str)
def test_another_models_checkpoint_is_refused(change, saved, tmp_path):
    other = compile_layers(tmp_path, **change)
    assert_not_resumed(other, saved, "is from another model")
    options = {"data": other.options["data"]}
    result = attempt(other.path, "eval", weights=saved, **options)
    assert (result.returncode, "another model" in result.stderr) == (int("layers" in change), True)
    result = attempt(other.path, "eval", weights=saved / "weights-6.safetensors", **options)
    assert (result.returncode, result.stderr) == (0, "")


def test_adapters_resume_only_on_the_weights_that_they_were_trained_on(program, tmp_path):
    adapted, saved = compile_layers(tmp_path, lora="w*", lora_rank=2), tmp_path / "saved"
    train(adapted, tmp_path / "straight", steps=5)
    train(adapted, saved, steps=2)
    assert train(adapted, saved, steps=5, resume=True, validate=adapted.options["data"]) == ""
    assert bits_of(saved) == bits_of(tmp_path / "straight")
    assert all("lora" in name for name in checkpoint_weights(saved))

    assert_not_resumed(program, saved, "holds LoRA adapters")
    assert_not_resumed(compile_layers(tmp_path, lora="w1", lora_rank=2), saved, "another --lora")
    rounded = compile_layers(tmp_path, lora="w*", lora_rank=2, precision="bf16")
    assert train(rounded, saved, steps=6, resume=True) == ""
    other = compile_layers(tmp_path, seed=1, lora="w*", lora_rank=2)
    assert_not_resumed(other, saved, "trained on other weights")


def test_frozen_tensors_have_no_gradient_and_no_state(tmp_path):
    def peak(**options):
        frozen = compile_layers(tmp_path, stages=1, plan=tmp_path / "plan.json", **options)
        return frozen, json.loads((tmp_path / "plan.json").read_text())["stages"][0]["peak_bytes"]

    (_, before), (frozen, after) = peak(), peak(freeze="w[12]")
    assert before - after >= 2 * 3 * 32 * 32 * 4
    train(frozen, tmp_path / "saved", steps=1)
    state = safetensors.numpy.load(bits_of(tmp_path / "saved")[1])
    assert {name.split("/")[1] for name in state} == {"w0", "w3"}


def test_two_runs_cannot_save_to_one_folder(program, saved):
    options = {"steps": 10**9, "checkpoint": saved, "checkpoint_every": 10**9, "resume": True}
    words = [program.path, "train", *flags(**options, **program.options)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            assert_not_resumed(program, saved, "another run is saving there")
        finally:
            process.kill()


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    """The root of zero is finite, and its slope is not."""
    g = Graph()
    zeros = g.op("MatMul", g.batched(g.normal(4, 8)), g.weight(np.zeros((8, 8), np.float32), "w"))
    model, data = g.output(g.op("Sqrt", zeros)).save(tmp_path, labels=g.normal(4, 8))
    program = Program.compile(model, tmp_path / "program", loss="mse", stages=1)
    result = attempt(program.path, "train", data=data, steps=1, checkpoint=tmp_path / "saved")
    assert result.returncode == 1
    assert "a gradient is not finite at step 1, that of tensor 'w'" in result.stderr
    assert contents_of(tmp_path / "saved") == {}

    error = train(
        compile_layers(tmp_path, optimizer="sgd"),
        tmp_path / "saved",
        1,
        steps=1,
        lr=3e38,
        weight_decay=1e3,
    )
    assert "is not finite after step 1" in error
    assert contents_of(tmp_path / "saved") == {}


def test_a_kill_at_any_moment_changes_no_bit(program, pytestconfig, tmp_path):
    """Each step is saved. The kills go on until at least one has landed in a save."""
    random, log, saved = np.random.default_rng(0), tmp_path / "log", tmp_path / "saved"
    options = {"checkpoint_every": 1, "resume": True, "log": log, "seed": 3}
    words = [
        program.path,
        "train",
        *flags(steps=10**9, checkpoint=saved, **program.options | options),
    ]
    start, kills, in_saves = time.monotonic(), 0, 0
    train(program, tmp_path / "timed", steps=4, checkpoint_every=1)
    a_few_steps = time.monotonic() - start
    while kills < pytestconfig.getoption("kills") or not in_saves:
        assert in_saves or kills < 200, "no kill landed in a save"
        kills += 1
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            if random.random() < 0.9:
                process.stdout.readline()
            time.sleep(random.uniform(0, a_few_steps))
            process.kill()
            assert (process.communicate()[1], process.returncode) == (b"", -9)
        in_saves += len(contents_of(saved)) not in (0, 3, 6, 9)
    steps = manifest_of(saved)["step"] + 3
    print(f"{in_saves} of {kills} kills left a save unfinished, in {steps} steps")

    assert train(program, saved, steps=steps, **options) == ""
    train(program, tmp_path / "straight", steps=steps, seed=3, log=tmp_path / "straight.log")
    assert bits_of(saved) == bits_of(tmp_path / "straight")
    assert losses_in(log) == losses_in(tmp_path / "straight.log")
    assert len(contents_of(saved)) == 9


@pytest.mark.parametrize("limit", [100, 20_000])
def test_a_limit_on_files_loses_nothing(program, saved, limit):
    """The larger limit has room for the weights, and none for the optimizer's state."""
    before = contents_of(saved)
    words = [
        program.path,
        "train",
        *flags(steps=8, checkpoint=saved, resume=True, **program.options),
    ]
    result = subprocess.run(
        words,
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 1
    assert f"File too large; '{saved}' holds step 6" in result.stderr
    assert contents_of(saved) == before


# Its arguments are the disk, the checkpoints to start with, where to leave copies, and the command.
ON_FULLER_DISKS = """
disk=$1 saved=$2 copies=$3; shift 3
mount -t tmpfs -o size=1m none "$disk" || exit 77
for pages in $(seq 0 18); do
  rm -rf "$disk"/*; cp -r "$saved" "$disk/saved"
  cat /dev/zero >"$disk/filler" 2>/dev/null; truncate -s "-$((pages * 4096))" "$disk/filler"
  "$@" >/dev/null 2>"$copies/$pages.errors"; cp -r "$disk/saved" "$copies/$pages"
done
"""


@needs_namespaces
def test_a_full_disk_loses_nothing(program, saved, tmp_path):
    """It fills up at each page of a save in turn."""
    disk, copies = tmp_path / "disk", tmp_path / "copies"
    disk.mkdir(), copies.mkdir()
    words = [
        program.path,
        "train",
        *flags(steps=7, checkpoint=disk / "saved", resume=True, **program.options),
    ]
    script = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_FULLER_DISKS, "sh"]
    result = attempt(*script, disk, saved, copies, *words)
    if result.returncode == 77:
        pytest.skip(f"cannot mount a file system here: {result.stderr}")
    assert result.returncode == 0, result.stderr
    before, failures = contents_of(saved), 0
    train(program, saved, steps=7, resume=True)
    for errors in copies.glob("*.errors"):
        failed = "No space left on device" in errors.read_text()
        assert contents_of(errors.with_suffix("")) == (before if failed else contents_of(saved))
        failures += failed
    assert 10 < failures < 19


def test_version_1_still_opens(tmp_path):
    """The first release wrote the fixture, and the log of the same run without a break."""
    saved, data = shutil.copytree(VERSION_1 / "saved", tmp_path / "saved"), VERSION_1 / "data.npz"
    assert manifest_of(saved)["version"] == 1
    weights = safetensors.numpy.load_file(saved / "weights-4.safetensors")
    options = {"loss": "cross-entropy", "batch": 4, "micro_batches": 2, "stages": 2}
    program = Program.compile(VERSION_1 / "model.onnx", tmp_path / "program", **options)

    (logits,) = program.infer(data, weights=saved).values()
    expected = np.tanh(np.load(data)["x"] @ weights["first"]) @ weights["second"]
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    run(BIN / "gpipe-export", VERSION_1 / "model.onnx", saved, "-o", tmp_path / "tuned.onnx")
    tensors = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    assert_close({x.name: onnx.numpy_helper.to_array(x) for x in tensors}, weights, 0)

    losses = program.train(data, steps=9, lr=0.05, seed=3, checkpoint=saved, resume=True)
    unbroken = [loss for _, loss in losses_in(VERSION_1 / "unbroken.jsonl")]
    np.testing.assert_allclose(losses, unbroken[4:], rtol=1e-5)
    (earlier,) = (saved / "earlier").iterdir()
    assert contents_of(earlier) == contents_of(VERSION_1 / "saved")


def test_hugging_faces_loader_opens_the_weights(tmp_path):
    import torch
    from huggingface_hub import load_state_dict_from_file

    g = Graph()
    weight = g.normal(3, 2)
    model, _ = g.output(g.op("MatMul", g.batched(g.normal(4, 3)), g.weight(weight))).save(tmp_path)
    Program.compile(model, tmp_path / "program", stages=1)
    file = (tmp_path / "program.weights").rename(tmp_path / "model.safetensors")
    (loaded,) = load_state_dict_from_file(file).values()
    assert torch.equal(loaded, torch.from_numpy(weight))
