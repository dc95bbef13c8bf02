"""Fits links to transfers, and rings to NCCL's collectives."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpipe_fit import model
from gpipe_fit.model import COLLECTIVES, Array, Values
from gpipe_fit.solver import minimise
from gpipe_fit.timings import read_rows

FOLDS = 5

# The catalogue's fabrics: the system whose transfers give the link, the one whose collectives give
# the rings, and whether those cross hosts.
FABRICS = {
    "NVLink-3": ("a100_dgx", "a100_sxm", False),
    "NVLink-4": ("h100_dgx", "h100_sxm", False),
    "NVLink-5": ("b200_sxm", "b200_sxm", False),
    "NVLink-5-rack": ("gb200", "gb200", False),
    "PCIe-4": ("l40s", "l40s", False),
    "PCIe-5": ("rtx_pro_6000_server", "rtx_pro_6000_server", False),
    "A100-cluster": ("a100_dgx", "a100_dgx", True),
    "InfiniBand-400": ("h100_dgx", "h100_dgx", True),
}
# Beyond a pair, this host's rings collapse to a fraction of its link's rate, which says more of
# its processors than of PCIe.
MOST_RANKS = {"l40s": 2}


@dataclass(frozen=True)
class Messages:
    """The times of one group of ranks on one system, for transfers or for all collectives."""

    source: str
    system: str
    ranks: int
    crosses_hosts: bool
    are_transfers: bool
    # The collective, the bytes and the ranks.
    table: Array
    times: Array

    def select(self, rows: NDArray[np.bool_]) -> "Messages":
        return replace(self, table=self.table[rows], times=self.times[rows])

    def predict(self, values: Values) -> Array:
        if self.are_transfers:
            return model.predict_transfers(values, self.table[:, 1])
        return model.predict_collectives(values, self.table)

    def sent(self) -> Array:
        """The bytes that leave each rank."""
        return self.predict(defaultdict(float, bytes_per_us=1, eager_bytes_per_us=1))

    def roofline(self) -> Array:
        """At the highest rate that was measured, since a network's nominal rate is not known."""
        return np.asarray(self.sent() * np.min(self.times / self.sent()))


def read_messages(folder: Path) -> list[Messages]:
    grouped = defaultdict(list)
    for row in read_rows(folder / "collective.csv"):
        ranks, transfers = int(row["ranks"]), row["collective"] == "send_recv"
        key = row["source"], row["system"], ranks, int(row["ranks_per_node"]) < ranks, transfers
        kind = 0 if transfers else COLLECTIVES.index(row["collective"])
        grouped[key].append([kind, float(row["bytes"]), ranks, float(row["time_us"])])
    tables = {key: np.array(rows) for key, rows in sorted(grouped.items())}
    return [Messages(*key, table[:, :3], table[:, 3]) for key, table in tables.items()]


def fit(messages: Messages) -> dict[str, float]:
    floor, rate = float(messages.times.min()), float(np.max(messages.sent() / messages.times))
    guesses = [floor, floor / 10, rate / 3, 2 * floor, rate]
    names = model.RING
    if messages.are_transfers:
        names, guesses = model.LINK, [floor, rate]

    def residuals(values: Values) -> Array:
        return np.log(messages.predict(values) / messages.times)

    return minimise(residuals, dict(zip(names, guesses, strict=True)), dict.fromkeys(names, 1e-3))


def predict_held_out(messages: Messages) -> Array:
    """Predicts each fifth of the sizes from a fit to the others."""
    folds = np.unique(messages.table[:, 1], return_inverse=True)[1] % FOLDS
    predicted = np.empty(len(folds))
    for fold in range(FOLDS):
        held = folds == fold
        predicted[held] = messages.select(held).predict(fit(messages.select(~held)))
    return predicted


def transfers_on(system: list[Messages]) -> Iterator[Messages]:
    yield from (messages for messages in system if messages.are_transfers)
    # Failing those, an all-to-all of two ranks is a transfer of half its bytes each way.
    for pair in (messages for messages in system if messages.ranks == 2):
        pair = pair.select(pair.table[:, 0] == COLLECTIVES.index("all_to_all"))
        yield replace(pair, are_transfers=True, table=pair.table / [1, 2, 1])


def fit_fabrics(measured: list[Messages]) -> dict[str, Any]:
    links, rings = {}, defaultdict(list)
    for name, (link_system, ring_system, crosses_hosts) in FABRICS.items():
        alike = [messages for messages in measured if messages.crosses_hosts == crosses_hosts]
        links[name] = fit(next(transfers_on([x for x in alike if x.system == link_system])))
        for messages in alike:
            is_typical = messages.ranks <= MOST_RANKS.get(ring_system, messages.ranks)
            if messages.system == ring_system and not messages.are_transfers and is_typical:
                rings[name].append({"ranks": messages.ranks, **fit(messages)})
    return {"links": links, "rings": rings}
