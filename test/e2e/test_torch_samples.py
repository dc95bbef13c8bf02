"""A seeded sample of PyTorch's OpInfo and ModuleInfo samples. The manual says how to run all."""

import random

import pytest

pytestmark = pytest.mark.xdist_group("torch-samples")


@pytest.mark.parametrize("group", ["nn.functional", "torch.nn", "other ops"])
def test_none_is_wrong(group):
    from gpipe_reference import torch_samples

    names = [name for name in torch_samples.catalogue() if torch_samples.group_of(name) == group]
    chosen = random.Random(0).sample(names, 6)
    verdicts = [each for name in chosen for each in torch_samples.run(name, most=4)]
    assert [each for each in verdicts if each.kind == torch_samples.WRONG] == []
    assert sum(each.kind == torch_samples.RIGHT for each in verdicts) >= len(verdicts) / 2 > 0


def test_a_loss_whose_shape_pytorch_mistakes_without_contents():
    from gpipe_reference import torch_samples

    verdicts = torch_samples.run("nn.MultiLabelMarginLoss")
    assert {each.kind for each in verdicts} == {torch_samples.RIGHT}
