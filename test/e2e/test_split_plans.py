"""Plans that split ops, the vocabulary or weights: what they hold and send, and when they win."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from gpipe_reference.llama import SHAPES
from planner import SMALL, Planner, peak

ONE_STAGE = {"stages": 1, "batch": 2, "micro_batches": 1}


def state_of(plan):
    (stage,) = plan["stages"]
    return sum(stage[f"{part}_bytes"] for part in ["weight", "gradient", "optimizer"])


def traffic_of(folder, shape, **options):
    """By phase and kind, the elements of the whole tensors of the collectives that join ranks."""
    Planner(folder, shape)(stages=1, batch=1, micro_batches=1, dump_ir=folder / "ir", **options)
    traffic = Counter()
    text = next((folder / "ir").glob("*nn-autodiff*")).read_text()
    for line in text.split("nn.model @train")[1].split("nn.model")[0].splitlines():
        kind = re.search(r"kind = (all_\w+|reduce_scatter)", line)
        if kind:
            sizes = [
                [int(size) for size in sizes.split("x")]
                for sizes in re.findall(r"tensor<(\d+x\d+x\d+)x", line)
            ]
            whole = max((a * b * c for a, b, c in sizes), default=0)
            traffic["backward" if "nn.phase" in line else "forward", kind[1]] += whole
    return traffic


def traffic_of_a_layer(folder, shape, **options):
    deeper = traffic_of(folder, replace(shape, layers=3), **options)
    return deeper - traffic_of(folder, replace(shape, layers=2), **options)


@pytest.mark.parametrize(
    "shape", [SMALL, replace(SMALL, is_gpt=True, is_tied=True)], ids=["", "gpt"]
)
def test_the_tensor_axis_finds_megatrons_collectives(shape, tmp_path):
    values = shape.length * shape.width
    assert traffic_of_a_layer(tmp_path, shape, tensor_parallel=4) == {
        (phase, kind): 2 * values
        for phase in ["forward", "backward"]
        for kind in ["all_gather", "reduce_scatter"]
    }


def test_the_context_axis_only_exchanges_heads_for_positions(tmp_path):
    # Queries and results, and keys and values of half their width.
    part = 3 * SMALL.length * SMALL.width // 4
    traffic = traffic_of_a_layer(tmp_path, SMALL, context_parallel=4)
    assert traffic == {("forward", "all_to_all"): part, ("backward", "all_to_all"): part}


@pytest.mark.parametrize(
    "options", [{"tensor_parallel": 2}, {"replicas": 2, "shard_weights": True}], ids=str
)
def test_two_ranks_each_hold_half(options, tmp_path):
    planner = Planner(tmp_path)
    assert state_of(planner(**ONE_STAGE | options)) < 0.51 * state_of(planner(**ONE_STAGE))


@pytest.mark.parametrize("axis", ["tensor_parallel", "context_parallel"])
def test_activations_are_split_too(axis, tmp_path):
    planner = Planner(tmp_path)
    whole, split = (planner(**ONE_STAGE, **{axis: ranks})["stages"][0] for ranks in [1, 4])
    assert split["activation_bytes"] < 0.45 * whole["activation_bytes"]


def test_a_split_vocabulary_evens_out_the_stages(tmp_path):
    planner = Planner(tmp_path, replace(SMALL, vocabulary=131_072))
    options = {"stages": 4, "batch": 32, "micro_batches": 32, "precision": "bf16"}
    whole, split = planner(**options), planner(split_vocabulary=True, **options)
    assert split["step_us"] < 0.6 * whole["step_us"]
    assert peak(split) < peak(whole)


@pytest.mark.parametrize("steering", [{"cut": "*lm_head*"}, {"pin": "*embed*=1"}], ids=str)
def test_a_split_vocabulary_has_no_one_stage(steering, tmp_path):
    error = Planner(tmp_path).error(stages=2, split_vocabulary=True, **steering)
    assert "which --split-vocabulary spreads over all stages" in error


def test_the_planner_splits_a_lone_sample_and_says_why(tmp_path):
    planner = Planner(tmp_path, replace(SHAPES["8B"], layers=2, length=16_384))
    options = {"devices": "16xH100", "batch": 1, "micro_batches": None, "precision": "bf16"}
    plan = planner(**options)
    assert plan["tensor_parallel"] * plan["context_parallel"] == 16
    assert any(re.match("(Tensor|Context) parallel \\d+: ", x) for x in plan["reasons"])
    assert any("have the most traffic" in x for x in plan["reasons"])
    for tensor in [1, 2, 4, 8]:
        mesh = {"stages": 1, "tensor_parallel": tensor, "context_parallel": 16 // tensor}
        other = planner(shard_optimizer=True, **options | mesh)
        assert plan["step_us"] < 1.05 * other["step_us"]

    again = planner(**planner.follow(plan, devices=None, precision="bf16"))
    assert again["step_us"] == pytest.approx(plan["step_us"])


def test_the_planner_keeps_a_degree_that_it_is_given(tmp_path):
    plan = Planner(tmp_path)(devices="8xA100", batch=32, micro_batches=None, tensor_parallel=4)
    assert plan["tensor_parallel"] == 4
    assert len(plan["stages"]) * plan["replicas"] * plan["context_parallel"] == 2


def test_splitting_is_offered_where_no_stage_could_hold_an_op(tmp_path):
    planner = Planner(tmp_path, replace(SMALL, layers=1, vocabulary=262_144, length=64))
    assert "(--tensor-parallel " in planner.error(memory="1GiB", **ONE_STAGE)
