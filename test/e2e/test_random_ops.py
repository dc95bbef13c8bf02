"""Random ops have their distributions, and every plan draws the same."""

import numpy as np
import pytest
import torch
import torchvision
from scipy import stats
from torch import nn

import gpipe
from eager import PLAN, WIDTH, Net, rows, seeded
from gpipe_reference.tools import Program
from graphs import Graph

CHANCES = np.array([0.1, 0.6, 0.0, 0.3], np.float32)


@pytest.fixture(scope="module")
def drawing(tmp_path_factory):
    g = Graph()
    x, chances = g.batched(np.zeros((16, 500), "f")), g.batched(np.tile(CHANCES, (16, 1)))
    g.output(
        g.op("RandomUniformLike", x, low=-1.0, high=3.0),
        g.op("RandomNormalLike", x, mean=2.0, scale=0.5),
        g.op("Bernoulli", g.op("Add", x, 0.3)),
        g.op("Multinomial", g.op("Log", chances), sample_size=500),
        g.op("Add", x, g.op("RandomUniform", shape=[500])),
        g.op("Add", x, g.op("RandomNormal", shape=[500])),
    )
    folder = tmp_path_factory.mktemp("drawing")
    model, data = g.save(folder)

    def draw(seed=0, **plan):
        outputs = Program.compile(model, folder / "program", batch=8, **plan).infer(data, seed=seed)
        return [outputs[each.name] for each in g.outputs]

    return draw


def test_distributions(drawing, target):
    uniform, normal, coins, classes, flat, bell = drawing(target=target, stages=1)
    counts = np.bincount(classes.ravel(), minlength=4)
    tests = [
        stats.kstest(uniform.ravel(), stats.uniform(-1, 4).cdf),
        stats.kstest(normal.ravel(), stats.norm(2, 0.5).cdf),
        stats.binomtest(int(coins.sum()), coins.size, 0.3),
        stats.chisquare(counts[CHANCES > 0], classes.size * np.array([0.1, 0.6, 0.3])),
        stats.kstest(flat[0], "uniform"),
        stats.kstest(bell[0], "norm"),
        stats.pearsonr(uniform.ravel(), normal.ravel()),
        stats.pearsonr(uniform[:8].ravel(), uniform[8:].ravel()),
    ]
    assert min(each.pvalue for each in tests) > 1e-3
    assert counts[2] == 0


def test_draws_follow_the_seed_and_not_the_plan(drawing):
    first = drawing(stages=1)
    for own, other in zip(first, drawing(stages=2, micro_batches=2, replicas=2), strict=True):
        np.testing.assert_array_equal(own, other)
    assert not any(map(np.array_equal, first, drawing(seed=1, stages=1)))


def drop_layer(net, x):
    return x if net.training and torch.rand([]) < 0.5 else net.layer(x)


IDIOMS = {
    "vae": lambda net, x: x + torch.randn_like(x) * net.layer(x).exp(),
    "diffusion": lambda net, x: x + torch.randint(9, (len(x), 1, 1)) * torch.randn(x.shape),
    "depth": lambda net, x: x + torchvision.ops.stochastic_depth(net.layer(x), 0.5, "row"),
    "channels": lambda net, x: nn.functional.dropout2d(x[..., None], 0.5)[..., 0],
    "gumbel": lambda net, x: nn.functional.gumbel_softmax(x, hard=True),
    "layers": drop_layer,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_losses_are_distributed_as_pytorchs(name):
    module = seeded(lambda: Net(IDIOMS[name], layer=nn.Linear(WIDTH, WIDTH)))
    x, labels = rows(3), rows(3)
    expected = [nn.functional.mse_loss(module(x), labels).item() for _ in range(300)]
    runs = []
    for plan in [{}, {"stages": 2, "micro_batches": 4}]:
        with gpipe.compile(module, x, labels, loss="mse", **PLAN | {"lr": 0} | plan) as model:
            runs.append([model.step(x, labels) for _ in range(300)])
    np.testing.assert_allclose(*runs, rtol=1e-5)
    assert stats.ks_2samp(np.round(runs[0], 4), np.round(expected, 4)).pvalue > 1e-3


def seeds(_, x):
    torch.manual_seed(3)
    return x + torch.randn(WIDTH)


def rewinds(_, x):
    state, first = torch.get_rng_state(), torch.rand_like(x)
    torch.set_rng_state(state)
    return x + first - torch.rand_like(x)


def has_a_generator(_, x):
    return x + torch.randn(WIDTH, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("between", [seeds, rewinds, has_a_generator])
def test_draws_that_are_meant_to_repeat_are_refused(between):
    with pytest.raises(gpipe.CompileError, match=r"fixed noise.*\s+at .*test_random_ops\.py"):
        gpipe.compile(Net(between), rows(), stages=1)
