"""Trains a module with gpipe and with eager PyTorch, and compares all that comes of it."""

import pytest
import torch
from torch import nn

import gpipe

RATE, WIDTH, SAMPLES = 0.05, 6, 8
PLAN = {"target": "cpu", "stages": 1, "optimizer": "sgd", "lr": RATE}


class Net(nn.Module):
    """Two layers, with `between(self, hidden, *further arguments)` as the idiom under test."""

    def __init__(self, between, **members):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.between = between
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x, *more):
        return self.last(self.between(self, self.first(x), *more))


def seeded(make):
    torch.manual_seed(0)
    return make()


def rows(*shape):
    return torch.randn(SAMPLES, *shape, WIDTH)


def first_of(result):
    return result if isinstance(result, torch.Tensor) else first_of(result[0])


def check_module(make, inputs=None, labels=None, loss=None, tolerance=1e-4, **options):
    """Three steps give PyTorch's losses and state, and `infer` then gives what `eval()` does.

    `inputs` makes a step's tuple of arguments, and `labels` its labels from the output.
    """
    module, reference = seeded(make), seeded(make)
    inputs, labels = inputs or (lambda: (rows(),)), labels or torch.randn_like
    criterion, optimizer = loss or nn.MSELoss(), torch.optim.SGD(reference.parameters(), RATE)
    model = None
    for _ in range(3):
        arguments = inputs()
        optimizer.zero_grad()
        output = first_of(reference(*arguments))
        wanted = labels(output.detach())
        expected = criterion(output, wanted)
        expected.backward()
        optimizer.step()
        model = model or gpipe.compile(
            module, arguments, wanted, loss=loss or "mse", **PLAN | options
        )
        assert model.step(*arguments, wanted) == pytest.approx(expected.item(), rel=tolerance)

    model.copy_to(module)
    close = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), **close)
    inferred = torch.from_numpy(next(iter(model.infer(*arguments).values())))
    torch.testing.assert_close(inferred, first_of(reference.eval()(*arguments)), **close)
    return model
