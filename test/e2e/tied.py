"""A small model with a tied table, and the same training in PyTorch."""

import numpy as np
import torch

from gpipe_reference.tools import Program, checkpoint_weights
from graphs import Graph, assert_close
from torch_optimizers import OPTIMIZERS

# The second batch is short, and leaves the last replica nothing but padding.
SAMPLES, BATCH, STEPS = 15, 11, 4
TOKENS, WIDTH, HIDDEN, LAYERS = 301, 60, 391, 2
SMOOTH = {"adamw": {"eps": 1e-3}, "lamb": {"eps": 1e-3}, "sgd-momentum": {}, "sgd": {}}


class Tied:
    """Its table is its head too. Its matrices fill several buckets, and no shard is even."""

    def __init__(self, folder):
        g = self.graph = Graph()
        table = g.weight(g.normal(TOKENS, WIDTH) / 4, "table")
        x = g.op("Gather", table, g.batched(g.random.integers(TOKENS, size=SAMPLES), "tokens"))
        for n in range(LAYERS):
            x = g.op("MatMul", x, g.weight(g.normal(WIDTH, HIDDEN) / 4, f"up{n}"))
            x = g.op("Tanh", g.op("Add", x, g.weight(g.normal(HIDDEN) / 4, f"wide{n}")))
            x = g.op("MatMul", x, g.weight(g.normal(HIDDEN, WIDTH) / 20, f"down{n}"))
            x = g.op("Add", x, g.weight(g.normal(WIDTH) / 4, f"narrow{n}"))
        g.output(g.op("MatMul", x, g.op("Transpose", table)))
        self.labels = g.random.integers(TOKENS, size=SAMPLES)
        self.labels[[0, 1, 7]] = -100
        self.folder = folder
        self.model, self.data = g.save(folder, labels=self.labels)

    def compile(self, **options):
        fixed = {"loss": "cross-entropy", "batch": BATCH, "stages": 2, "micro_batches": 2}
        return Program.compile(self.model, self.folder / "program", **fixed | options)

    def train(self, program, name="saved", steps=STEPS, **flags):
        """The log, and what training added to each weight."""
        flags = {"lr": 0.01, "no_shuffle": True, "threads": 1, **flags}
        flags |= {} if "resume" in flags else {"overwrite": True}
        log = program.train_log(self.data, steps=steps, checkpoint=self.folder / name, **flags)
        weights = checkpoint_weights(self.folder / name)
        return log, {name: weights[name] - start for name, start in self.graph.weights.items()}

    def in_pytorch(self, optimizer, limit=np.inf):
        """The losses, the norms before clipping, and what training added to each weight."""
        start = self.graph.weights
        w = {name: torch.tensor(array, requires_grad=True) for name, array in start.items()}
        rule = OPTIMIZERS[optimizer][0]([{"params": w.values()}], lr=0.01, **SMOOTH[optimizer])
        losses, norms = [], []
        for rows in [slice(0, BATCH), slice(BATCH, None)] * (STEPS // 2):
            x = w["table"][self.graph.data["tokens"][rows]]
            for n in range(LAYERS):
                x = torch.tanh(x @ w[f"up{n}"] + w[f"wide{n}"]) @ w[f"down{n}"] + w[f"narrow{n}"]
            rule.zero_grad()
            labels = torch.tensor(self.labels[rows])
            loss = torch.nn.functional.cross_entropy(x @ w["table"].T, labels)
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(w.values(), limit).item())
            rule.step()
        return losses, norms, {name: w[name].detach().numpy() - start[name] for name in w}


def column(log, name):
    return [line[name] for line in log]


def check_with_clipping(tied, monkeypatch, target, optimizer, **options):
    losses, norms, changes = tied.in_pytorch(optimizer, limit=1)
    assert min(norms) > 1
    program = tied.compile(target=target, optimizer=optimizer, **options)
    flags = {"epsilon": SMOOTH[optimizer]["eps"]} if SMOOTH[optimizer] else {}
    log, actual = tied.train(program, clip_norm=1, **flags)
    np.testing.assert_allclose(column(log, "loss"), losses, rtol=2e-4)
    np.testing.assert_allclose(column(log, "grad_norm"), norms, rtol=1e-4)
    assert_close(actual, changes, 1e-3)
    assert_close(program.infer(tied.data), tied.graph.expected())

    for setting in ["ORDER=serial", "GPUS=3"] if target == "cuda-emulated" else []:
        with monkeypatch.context() as changed:
            changed.setenv(*f"GPIPE_EMULATOR_{setting}".split("="))
            again, _ = tied.train(program, steps=2, clip_norm=1, **flags)
        # Four ranks that share GPUs add up their terms in another order than NCCL does.
        tolerance = 1e-6 if "GPUS" in setting and "tensor_parallel" in options else 0
        np.testing.assert_allclose(column(again, "loss"), column(log, "loss")[:2], rtol=tolerance)
