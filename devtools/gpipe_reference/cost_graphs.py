"""Judges a partition of a profiled graph straight from the file, without any of gpipe's code."""

from __future__ import annotations

import math
from typing import Any

Json = dict[str, Any]


def slowest_stage(graph: Json, stages: list[list[int]]) -> float:
    """Raises ValueError if these lists of ids are not a valid partition."""
    nodes = {node["id"]: node for node in graph["nodes"]}
    stage_of = {id_: number for number, ids in enumerate(stages) for id_ in ids}
    if sorted(id_ for ids in stages for id_ in ids) != sorted(nodes):
        raise ValueError("not every node is in exactly one stage")
    if len(stages) > graph["maxFPGAs"]:
        raise ValueError("there are too many stages")
    if any(sum(nodes[id_]["size"] for id_ in ids) > graph["maxSizePerFPGA"] for ids in stages):
        raise ValueError("a stage is out of memory")

    stage_of_class: dict[int, int] = {}
    for id_, node in nodes.items():
        colour = node.get("colorClass")
        if colour is not None and stage_of_class.setdefault(colour, stage_of[id_]) != stage_of[id_]:
            raise ValueError(f"class {colour} is split")

    transfers: list[dict[int, float]] = [{} for _ in stages]
    for edge in graph["edges"]:
        source, destination = edge["sourceId"], edge["destId"]
        sender, receiver = stage_of[source], stage_of[destination]
        is_forward = not any(nodes[id_].get("isBackwardNode") for id_ in (source, destination))
        if is_forward and receiver < sender:
            raise ValueError(f"the edge from {source} to {destination} goes to an earlier stage")
        if sender != receiver:
            transfers[sender][source] = transfers[receiver][source] = edge["cost"]
    return max(
        math.fsum([*(nodes[id_]["fpgaLatency"] for id_ in ids), *costs.values()])
        for ids, costs in zip(stages, transfers, strict=True)
    )


def check_plan(graph: Json, plan: Json) -> float:
    """Returns the plan's true load. Raises ValueError if the plan is invalid or misstates it."""
    load = slowest_stage(graph, [stage["nodes"] for stage in plan["stages"]])
    if not math.isclose(load, plan["bottleneck_us"]):
        raise ValueError(f"the plan claims {plan['bottleneck_us']}, but its load is {load}")
    if plan["lower_bound_us"] > plan["bottleneck_us"]:
        raise ValueError("the plan beats its own lower bound")
    return load
