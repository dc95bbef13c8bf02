"""Attention is found however it is spelt, and the fused call computes what the spelling does."""

import re

import numpy as np
import pytest

from graphs import Graph, check_gradients

LOWEST = np.finfo(np.float32).min
SAMPLES, HEADS, LENGTH, DEPTH = 2, 4, 70, 6


def heads(g, count=HEADS, length=LENGTH):
    return g.op("Transpose", g.weight(g.normal(SAMPLES, length, count, DEPTH)), perm=[0, 2, 1, 3])


def scores(g, query, key):
    return g.op("MatMul", query, g.op("Transpose", key, perm=[0, 1, 3, 2]))


def attend(g, logits, value):
    return g.op("MatMul", g.op("Softmax", logits, axis=-1), value)


def visible(g, ahead=0):
    """Too large to fold, so it has to be proved causal."""
    positions = g.op("Range", 0, LENGTH, 1)
    return g.op("LessOrEqual", positions, g.op("Unsqueeze", g.op("Add", positions, ahead), [1]))


def scaled_queries(g):
    return attend(g, scores(g, g.op("Mul", heads(g), 0.4), heads(g, length=9)), heads(g, length=9))


def selected_causal(g):
    logits = g.op("Div", scores(g, heads(g), heads(g)), 2.5)
    return attend(g, g.op("Where", visible(g), logits, LOWEST), heads(g))


def stored_causal(g):
    mask = np.triu(np.full((9, 9), -np.inf), 1)
    query, key, value = (heads(g, length=9) for _ in range(3))
    return attend(g, g.op("Add", mask, scores(g, query, key)), value)


def one_step_ahead(g):
    mask = g.op("Where", visible(g, ahead=1), 0.0, -np.inf)
    return attend(g, g.op("Add", scores(g, heads(g), heads(g)), mask), heads(g))


def padded_then_scaled(g):
    padding = g.input(np.where(g.normal(SAMPLES, 1, 1, LENGTH) > 0, 0, -1e4).astype("f"))
    logits = g.op("Where", visible(g, ahead=20), scores(g, heads(g), heads(g)), -np.inf)
    return attend(g, g.op("Mul", g.op("Add", logits, padding), 0.5), heads(g))


def repeated(g, order):
    shared = g.op("Unsqueeze", heads(g, count=2), [order])
    spread = g.op("Expand", shared, [SAMPLES, 2, 2, LENGTH, DEPTH])
    return g.op("Reshape", spread, [SAMPLES, HEADS, LENGTH, DEPTH])


def shared_heads(g):
    return attend(g, scores(g, heads(g), repeated(g, 2)), repeated(g, 2))


def alternating_heads(g):
    return attend(g, scores(g, heads(g), repeated(g, 1)), repeated(g, 1))


def flat_self_attention(g):
    x = g.weight(g.normal(3, 11, 5))
    return attend(g, g.op("MatMul", x, g.op("Transpose", x, perm=[0, 2, 1])), x)


def trained_bias(g):
    bias = g.weight(g.normal(HEADS, LENGTH, LENGTH))
    return attend(g, g.op("Add", scores(g, heads(g), heads(g)), bias), heads(g))


@pytest.mark.parametrize(
    ("spelling", "call"),
    [
        (scaled_queries, [".biased = 0", ".ahead = 8", ".keys = 9"]),
        (selected_causal, [".biased = 0", ".ahead = 0"]),
        (stored_causal, [".biased = 0", ".ahead = 0"]),
        (one_step_ahead, [".biased = 0", ".ahead = 1"]),
        (padded_then_scaled, [".biased = 0", ".masked = 1"]),
        (shared_heads, [".heads = 4", ".key_heads = 2"]),
        (alternating_heads, [".heads = 4", ".key_heads = 4"]),
        (flat_self_attention, [".heads = 3", ".samples = 1"]),
        (trained_bias, [".biased = 1", ".trains_bias = 1"]),
    ],
)
def test_spelling(spelling, call, target, tmp_path):
    g = Graph()
    g.output(spelling(g))
    check_gradients(g, tmp_path, target=target, stages=1, emit=tmp_path / "project")

    lines = (tmp_path / "project" / "host.c").read_text().splitlines()
    gradients = [line for line in lines if "GPIPE_ATTENTION_GRAD" in line]
    assert any("GPIPE_ATTENTION," in line for line in lines)
    assert len(gradients) == 1
    for field in call:
        # C leaves a field at 0 if it is not named.
        name, value = field.split(" = ")
        assert (re.findall(rf"\{name} = (\d+)", gradients[0]) or ["0"]) == [value]
