"""Modules that pick elements by a mask of the data, against PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import gpipe
from eager import PLAN, SAMPLES, WIDTH, Net, check_module, rows, seeded
from graphs import assert_close


def overwrite(net, x, mask):
    x = x.clone()
    x[mask] = net.layer(x[mask]).tanh()
    return x


def by_positions(net, x, mask):
    where = mask.nonzero(as_tuple=True)
    return x.index_put(where, x[where].square().add(0.1).log(), accumulate=True)


def masked():
    return rows(5), torch.rand(SAMPLES, 5) < 0.4


@pytest.mark.parametrize(
    "between, micro_batches",
    [
        (overwrite, 4),
        (by_positions, 4),
        (lambda net, x, mask: x - x[mask].mean(0), 1),
        (lambda net, x, mask: x * functional.cross_entropy(x[mask], x[mask].cos().softmax(1)), 1),
        (
            lambda net, x, mask: (
                x * functional.kl_div(x[mask], x[mask].exp() / 2, reduction="batchmean")
            ),
            1,
        ),
        (lambda net, x, mask: x * x.masked_select(mask[..., None]).max(), 1),
    ],
)
def test_idioms(between, micro_batches):
    check_module(
        lambda: Net(between, layer=seeded(lambda: nn.Linear(WIDTH, WIDTH))),
        masked,
        stages=2,
        micro_batches=micro_batches,
    )


def test_a_loss_over_the_picked_positions():
    def loss(output, labels):
        return functional.cross_entropy(output[labels > 1], labels[labels > 1])

    def labels(output):
        return torch.randint(WIDTH, output.shape[:-1])

    check_module(lambda: Net(lambda _, x: x), lambda: (rows(5),), labels, loss, micro_batches=4)


def test_an_output_has_its_real_size():
    module, arguments = Net(lambda _, x, mask: x[mask]), masked()
    with gpipe.compile(module, arguments, stages=1) as model:
        outputs = model.infer(*arguments)
    assert_close(outputs, dict.fromkeys(outputs, module(*arguments).detach().numpy()))


@pytest.mark.parametrize(
    "between",
    [
        lambda _, x, mask: x + x[mask][0],
        lambda _, x, mask: x + x[mask].softmax(0).amax(0),
        lambda _, x, mask: x / x[mask].shape[0],
        lambda _, x, mask: x / len(x[mask]),
        lambda _, x, mask: x + torch.cat([x[mask], x[mask].cos()]).mean(),
        lambda _, x, mask: x + torch.trapezoid(x[mask], dim=0),
        lambda _, x, mask: x @ torch.cov(x[mask].T),
        lambda _, x, mask: x + (x[mask][:, 0].sort().values * x[mask][:, 1]).sum(),
    ],
)
def test_what_needs_their_order_or_number_is_refused(between):
    with pytest.raises(gpipe.Error, match=r"torch\.where\s+at .*test_selections\.py"):
        gpipe.compile(Net(between), masked(), rows(5), loss="mse", **PLAN)
