"""Fits everything to all measurements, and writes the file that is built into gpipe."""

import json
import re
from pathlib import Path
from typing import Any

from gpipe_fit import gpus, links, timings
from gpipe_fit.model import Values


def by_group(values: Values, groups: set[str]) -> dict[str, Any]:
    return {
        group: {name: values[f"{group}/{name}"] for name in gpus.GUESSES[group]}
        for group in gpus.GROUPS
        if group in groups
    }


def fit_all(folder: Path) -> dict[str, Any]:
    measured = timings.read_series(folder)
    any_gpu = gpus.fit_any_gpu(measured)
    own = {}
    for gpu in sorted({series.gpu for series in measured}):
        values = gpus.fit_one_gpu(gpu, measured, any_gpu)
        own[gpu] = by_group(values, {series.group for series in measured if series.gpu == gpu})
        if any(values[name] != 1 for name in gpus.CORRECTIONS):
            own[gpu]["corrections"] = [round(values[name], 2) for name in gpus.CORRECTIONS]
    return {
        "version": 1,
        "made_by": "python -m gpipe_fit coefficients",
        "any_gpu": by_group(any_gpu, set(gpus.GROUPS)),
        "gpus": own,
        **links.fit_fabrics(links.read_messages(folder)),
    }


def format_file(coefficients: dict[str, Any]) -> str:
    """JSON with three significant digits, and a line for each innermost object or list."""
    rounded = json.loads(json.dumps(coefficients), parse_float=lambda x: float(f"{float(x):.3g}"))
    innermost = r"[\[{][^\[\]{}]*[\]}]"
    text = json.dumps(rounded, indent=1)
    return re.sub(innermost, lambda part: json.dumps(json.loads(part[0])), text) + "\n"
