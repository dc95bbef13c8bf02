"""Carries over a plan that was saved for a module while PyTorch's exporter named its nodes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from gpipe._graph import Place


def migrate(path: Path, places: Mapping[str, Place], migrated: Path) -> Path:
    """Each chunk starts at the module that it did. Any other file is left to the compiler."""
    try:
        plan = json.loads(path.read_bytes())
        names = [node for stage in plan["stages"] for node in stage["nodes"]]
        chunks = sorted((c for s in plan["stages"] for c in s["chunks"]), key=lambda c: c["number"])
        starts = [chunk["modules"].partition(" to ")[0] for chunk in chunks]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return path
    if not any(name.startswith(("node_", "/")) for name in names):
        return path

    nodes, cuts = list(places), [0]
    for start in starts[1:]:
        later = range(cuts[-1] + 1, len(nodes))
        inside = [n for n in later if f".{start}." in f".module.{places[nodes[n]].module}."]
        cuts.append(inside[0] if inside else len(nodes))
    for chunk, first, end in zip(chunks, cuts, [*cuts[1:], len(nodes)], strict=True):
        chunk["nodes"] = nodes[first:end]
    for stage in plan["stages"]:
        stage["nodes"] = [node for chunk in stage["chunks"] for node in chunk["nodes"]]
    for key in ("kernel_chunks", "recomputed"):
        plan.pop(key, None)
    migrated.write_text(json.dumps(plan))
    return migrated
