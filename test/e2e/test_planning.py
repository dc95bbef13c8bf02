"""The planner keeps to its caps, its pins and its saved plans, and `auto` is the best choice."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from gpipe_reference import growth
from gpipe_reference.tools import BIN, ROOT, Program, attempt, checkpoint_weights, run
from graphs import Graph
from planner import Planner, column, peak, write_plan

TINY_GPT = ROOT / "examples" / "tiny-gpt" / "tiny-gpt.onnx"
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zb-v", "v-half", "v-min"]


@pytest.fixture
def planner(tmp_path):
    return Planner(tmp_path)


def stages_of(plan, text):
    return {n for n, nodes in enumerate(column(plan, "nodes")) if any(text in x for x in nodes)}


@pytest.mark.parametrize("share", [None, 0.75, 0.6])
def test_auto_is_never_predicted_slower_than_a_named_choice(planner, share):
    cap = share and int(share * peak(planner(schedule="1f1b")))
    auto = planner(memory=cap)
    rivals = [{"schedule": name} for name in SCHEDULES]
    rivals += [{"recompute": mode} for mode in ["never", "always", "except-last"]]
    steps = []
    for rival in rivals:
        if plan := planner.maybe(memory=cap, **rival):
            assert peak(plan) <= (cap or 80 * 2**30), rival
            assert plan["lower_bound_us"] <= plan["bottleneck_us"], rival
            steps.append(plan["step_us"])
    assert auto["step_us"] == pytest.approx(min(steps), rel=1e-8)
    assert auto["schedule"] in auto["reasons"][0]


def test_the_micro_batch_is_the_best_of_all_sizes(planner):
    steps = [planner(micro_batches=pieces)["step_us"] for pieces in [1, 2, 3, 4, 8]]
    assert planner(micro_batches=None, stages=4)["step_us"] == pytest.approx(min(steps), rel=1e-8)


def test_recomputation_grows_as_the_cap_shrinks(planner):
    options = {"devices": "A100", "schedule": "1f1b"}
    whole = planner(**options)
    assert (whole["recompute"], column(whole, "recompute_us")) == ("never", [0])
    activations = whole["stages"][0]["activation_bytes"]
    times = [whole["step_us"]]
    for saved in [0.1, 0.3, 0.6]:
        cap = int(peak(whole) - saved * activations)
        plan = planner(memory=cap, **options)
        assert cap - 0.1 * activations <= peak(plan) <= cap
        times.append(plan["step_us"])
    assert times == sorted(set(times))
    assert times[-1] < planner(recompute="always", **options)["step_us"]


def test_partition_counts_micro_batches_in_flight(planner):
    options = {"schedule": "1f1b", "recompute": "never"}
    free = planner(**options)
    assert column(free, "peak_bytes")[0] == peak(free)
    capped = planner(memory=int(0.8 * peak(free)), **options)
    assert peak(capped) <= 0.8 * peak(free)
    assert column(capped, "forward_us")[0] < column(free, "forward_us")[0]


def test_a_slower_device_gets_less_of_the_model(planner):
    plan = planner(devices="1xH100,1xL4", schedule="1f1b")
    fast, slow = (stage["forward_us"] + stage["backward_us"] for stage in plan["stages"])
    assert column(plan, "device") == ["H100-SXM", "L4"]
    assert len(plan["stages"][0]["nodes"]) > 2 * len(plan["stages"][1]["nodes"])
    assert fast == pytest.approx(slow, rel=0.15)


def test_pins_and_cuts_are_obeyed(planner):
    plan = planner(pin=["*/layers.[0-4]/*=0", "*/layers.5/*=1", "*/layers.7/*=2"], cut="/lm_*")
    assert stages_of(plan, "layers.4/mlp") == {0}
    assert stages_of(plan, "layers.5/") == {1}
    assert stages_of(plan, "layers.7/mlp") == {2}
    assert stages_of(plan, "lm_head") == {3}
    assert plan["lower_bound_us"] == planner(schedule="1f1b")["lower_bound_us"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pin": "/model/layers.9/*=0"}, "names no node"),
        ({"pin": "/lm_head/*=4"}, "a stage from 0 to 3"),
        ({"pin": "/lm_head/*"}, "GLOB=STAGE"),
        ({"pin": ["*/layers.1/*=2", "*/layers.3/*=1"]}, "cannot come before one that it reads"),
        ({"pin": ["/lm_head/*=2", "/lm_*=3"]}, "on stages 2 and 3"),
        ({"cut": "/model/embed_tokens/*"}, "nothing comes before it"),
        ({"schedule": "2f2b"}, "neither auto, gpipe"),
        ({"schedule": "zb-v", "chunks": 3}, "zb-v"),
        ({"schedule": "interleaved", "chunks": 64}, "cannot fill 256 chunks"),
        ({"memory": "lots"}, "a size such as 24GiB"),
        ({"memory": "-1GB"}, "a size such as 24GiB"),
        ({"memory": "nan"}, "a size such as 24GiB"),
    ],
)
def test_bad_flags_are_named(planner, options, message):
    assert message in planner.error(**options)
    assert not planner.file.exists()


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "v-half"])
def test_a_saved_plan_comes_back_exactly(planner, schedule):
    cap = int(0.8 * peak(planner(schedule=schedule)))
    plan = planner(schedule=schedule, memory=cap, chunks=3 if schedule == "interleaved" else None)
    assert any(column(plan, "recompute_us"))
    again = planner(**planner.follow(plan, devices=None))
    for key in ["nodes", "device", "forward_us", "backward_us", "peak_bytes"]:
        assert column(again, key) == column(plan, key), key
    assert again["step_us"] == plan["step_us"]


def test_an_edited_plan_moves_nodes(planner):
    plan = planner(schedule="1f1b", cut=[f"/model/layers.{n}/*" for n in (2, 4, 6)])
    first, second = column(plan, "nodes")[:2]
    moved = [node for node in second if "layers.2/" in node]
    plan["stages"][0]["nodes"] = first + moved
    plan["stages"][1]["nodes"] = [node for node in second if node not in moved]
    edited = planner(**planner.follow(plan))
    assert stages_of(edited, "layers.2/mlp/down_proj") == {0}
    assert stages_of(edited, "layers.3/mlp") == {1}

    by_hand = {"version": 1, "stages": [{"nodes": nodes} for nodes in column(plan, "nodes")]}
    followed = column(planner(**planner.follow(by_hand)), "nodes")
    assert list(map(set, followed)) == list(map(set, column(edited, "nodes")))
    by_hand["stages"].reverse()
    assert "which it needs" in planner.error(**planner.follow(by_hand))
    by_hand["stages"][0]["nodes"].append("typo")
    assert "'typo', which the model does not have" in planner.error(**planner.follow(by_hand))


def test_the_first_releases_plan_still_compiles(tmp_path):
    """Its last stage lists no node, since it has only the loss."""
    g = Graph()
    x = g.batched(g.normal(8, 16))
    for _ in range(4):
        x = g.op("Relu", g.op("MatMul", x, g.weight(g.normal(16, 16))))
    model, data = g.output(x).save(tmp_path, labels=g.normal(8, 16))
    saved, plan = Path(__file__).parents[1] / "unit/data/first-plan.json", tmp_path / "plan.json"
    program = Program.compile(model, tmp_path / "program", loss="mse", from_plan=saved, plan=plan)
    before, after = (json.loads(file.read_text()) for file in (saved, plan))
    assert column(after, "nodes") == column(before, "nodes")
    assert after["micro_batch_size"] == before["micro_batch_size"]
    assert np.isfinite(program.train(data, steps=1)).all()


def test_every_remedy_for_a_plan_that_does_not_fit_works(planner):
    options = {"devices": "2xA100", "micro_batches": 4, "schedule": "1f1b", "recompute": "never"}
    options["memory"] = int(0.75 * peak(planner(**options)))
    message = planner.error(**options)
    assert re.search(r"so [\d.]+ MiB is missing", message)
    remedies = dict(re.findall(r"\(--([a-z-]+) (\w+)", message))
    assert remedies.keys() == {"stages", "recompute", "micro-batches", "precision"}
    for flag, value in remedies.items():
        assert peak(planner(**options | {flag.replace("-", "_"): value})) <= options["memory"]


@pytest.mark.parametrize(
    "options",
    [
        {"devices": "1xA100", "lora": "*q_proj*", "precision": "bf16", "micro_batches": None},
        {"devices": "4xA100"},
        {"devices": "3xA100", "recompute": "never", "schedule": "zero-bubble"},
        {"devices": "4xA100", "loss": None, "micro_batches": None},
    ],
    ids=str,
)
def test_what_a_refusal_says_is_needed_fits_and_is_about_the_least(planner, options):
    (figure,) = {
        re.search(r"needs ([\d.]+) MiB of memory", planner.error(memory=cap, **options))[1]
        for cap in ["1MB", "60MB"]
    }
    assert planner.maybe(memory=f"{figure}MiB", **options)
    for share in [0.95, 0.9, 0.8]:
        assert not planner.maybe(memory=f"{share * float(figure)}MiB", **options)


def test_gradients_that_travel_in_bf16_count_against_the_cap(tmp_path):
    model, _ = growth.write_mlp(tmp_path, layers=4, width=1024)
    options = {"loss": "mse", "replicas": 2, "stages": 1, "batch": 2}
    cap = int(1.05 * peak(write_plan(tmp_path / "plan.json", model, **options)[0]))
    result = attempt(BIN / "gpipe-plan", model, memory=cap, reduce_precision="bf16", **options)
    assert "no plan fits" in result.stderr


def test_an_op_that_cannot_fit_is_named(planner):
    message = planner.error(memory="30MB")
    assert re.search(r"Node '/lm_head/\w+' alone needs", message)
    assert "--stages" not in message


@pytest.mark.parametrize(("stages", "schedule"), [(1, "1f1b"), (2, "gpipe"), (3, "zb-v")])
def test_dropping_values_under_a_cap_keeps_the_bits(stages, schedule, target, tmp_path):
    tokens = np.random.default_rng(0).integers(256, size=(13, 65))
    np.savez(tmp_path / "data.npz", tokens=tokens[:, :-1], labels=tokens[:, 1:])
    options = {"loss": "cross-entropy", "batch": 8, "micro_batches": 2, "target": target}
    options |= {"stages": stages, "schedule": schedule, "plan": tmp_path / "plan.json"}

    def train(**more):
        program = Program.compile(TINY_GPT, tmp_path / "program", **options, **more)
        folder = tmp_path / f"checkpoint{len(more)}"
        losses = program.train(tmp_path / "data.npz", steps=2, threads=1, checkpoint=folder)
        weights = {name: array.tobytes() for name, array in checkpoint_weights(folder).items()}
        return json.loads(options["plan"].read_text()), (losses, weights)

    plan, expected = train()
    cap, tightening = peak(plan), max(column(plan, "activation_bytes")) // 12
    while not any(column(plan, "recompute_us")):  # At first, moving the cuts may be enough.
        cap -= tightening
        run(BIN / "gpipe-plan", TINY_GPT, memory=cap, **options)
        plan = json.loads(options["plan"].read_text())
    plan, actual = train(memory=cap)
    assert peak(plan) <= cap
    assert any(column(plan, "recompute_us"))
    assert actual == expected


def test_a_comparison_takes_the_fastest_that_fits(planner):
    plan = planner(devices=["2xL4@0.5", "2xH100@3"])
    slow, fast = plan["comparison"]
    assert plan["step_us"] == fast["step_us"] < slow["step_us"]
    assert (slow["price_per_hour"], fast["price_per_hour"]) == (1, 6)
