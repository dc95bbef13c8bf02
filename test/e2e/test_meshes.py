"""The planner divides devices into stages and replicas, and seats them by their traffic."""

import json
from dataclasses import replace

import pytest

from planner import SMALL, Planner, column, peak


@pytest.fixture
def planner(tmp_path):
    planner = Planner(tmp_path)
    planner.defaults |= {"micro_batches": None, "batch": 16}
    return planner


def layout(plan):
    return len(plan["stages"]), plan["replicas"]


@pytest.mark.parametrize(("memory", "stages"), [(None, 1), ("400MB", 2), ("260MB", 4)])
def test_no_mesh_of_stages_and_replicas_that_fits_is_faster(planner, memory, stages):
    meshes = [{"stages": 4 // n, "replicas": n} for n in (1, 2, 4)]
    named = [planner.maybe(memory=memory, shard_optimizer=True, **mesh) for mesh in meshes]
    fastest = min(filter(None, named), key=lambda x: x["step_us"])
    assert layout(fastest) == (stages, 4 // stages)
    plan = planner(memory=memory)
    assert plan["step_us"] <= fastest["step_us"] * (1 + 1e-8)
    assert plan["reasons"][0].startswith("Stages by replicas, {} by {}:".format(*layout(plan)))


@pytest.mark.parametrize(
    ("memory", "flag", "reason"),
    [("560MB", "shard_optimizer", "Optimizer state is"), ("400MB", "shard_weights", "Weights are")],
)
def test_state_is_sharded_unasked_where_that_gains(planner, memory, flag, reason):
    plan = planner(memory=memory, replicas=4)
    assert layout(plan) == (1, 4) and plan[flag]
    assert plan["reasons"][0].startswith(f"{reason} sharded: ")
    whole = planner.maybe(memory=memory, stages=1, replicas=4)
    assert whole is None or whole["step_us"] > plan["step_us"]
    assert planner(**planner.follow(plan))[flag]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stages": 2}, (2, 1)),
        ({"replicas": 2}, (2, 2)),
        ({"schedule": "1f1b"}, (4, 1)),
        ({"micro_batches": 4}, (4, 1)),
    ],
)
def test_flags_that_describe_a_pipeline_fix_the_layout(planner, options, expected):
    assert layout(planner(**options)) == expected


def two_hosts(folder, network):
    host = {"count": 2, "devices": [{"like": "A100", "count": 2}]}
    file = folder / "cluster.json"
    file.write_text(json.dumps({"version": 1, "hosts": [host], "network": network}))
    return file


@pytest.mark.parametrize(
    ("length", "batch", "adjacent"), [(16, 4, True), (2048, 256, False)], ids=["weights", "values"]
)
def test_the_heavier_traffic_stays_within_a_host(tmp_path, length, batch, adjacent):
    planner = Planner(tmp_path, replace(SMALL, length=length))
    options = {"devices": two_hosts(tmp_path, "Ethernet-10"), "schedule": "1f1b"}
    plan = planner(replicas=2, batch=batch, micro_batches=2, **options)
    first = plan["stages"][0]
    assert (first["gradient_bytes"] > first["sent_bytes"]) == adjacent
    assert plan["replicas_adjacent"] == adjacent
    swapped = planner(**planner.follow(plan | {"replicas_adjacent": not adjacent}, **options))
    assert swapped["replicas_adjacent"] != adjacent
    assert swapped["step_us"] > plan["step_us"]


def test_a_slow_network_and_wide_gradients_cost_time(tmp_path):
    planner = Planner(tmp_path)

    def waits(network, **options):
        options |= {"stages": 1, "replicas": 4, "micro_batches": 1}
        (stage,) = planner(devices=two_hosts(tmp_path, network), **options)["stages"]
        return stage["collective_us"], stage["gradient_bytes"]

    slow, size = waits("Ethernet-1")
    # Two hosts swap halves of their sums and of the totals, here at 110 bytes a microsecond.
    assert slow == pytest.approx(size / 110, rel=0.05)
    assert waits("Ethernet-1", reduce_precision="bf16")[0] == pytest.approx(slow / 2, rel=0.05)
    assert waits("InfiniBand-400")[0] < slow / 100


def test_a_saved_plan_keeps_its_replicas(planner):
    options = {"replicas": 2, "shard_optimizer": True, "reduce_precision": "bf16"}
    plan = planner(**options)
    again = planner(**planner.follow(plan, devices=None))
    assert {name: again[name] for name in options} == options
    assert (again["step_us"], column(again, "nodes")) == (plan["step_us"], column(plan, "nodes"))


def test_sharding_is_offered_where_it_would_fit(planner):
    options = {"stages": 1, "replicas": 4, "micro_batches": 4, "recompute": "never"}
    cap = peak(planner(shard_optimizer=True, **options))
    assert "(--shard-optimizer)" in planner.error(memory=cap, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 4, "batch": 3}, "a batch of 3 cannot feed 4 replicas"),
        ({"replicas": 4, "micro_batches": 5}, "cannot make 5 micro-batches for each of 4"),
        ({"replicas": 4096, "stages": 4096}, "more than 1048576 ranks"),
    ],
)
def test_bad_layouts_are_named(planner, options, message):
    assert message in planner.error(**options)
