"""Matrix products, convolutions, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpipe._graph import Value, constant, full, op, reshape
from gpipe._translate.table import decomposition, lowered, lowering


@lowering("mm", "bmm", "mv", "dot", "vdot")
def matmul(out: Tensor, x: Value, y: Value) -> Value:
    return op("MatMul", x, y)


def _add_product(start: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = product if alpha == 1 else alpha * product
    # With a `beta` of 0, not even NaN comes through.
    return product if beta == 0 else product + (start if beta == 1 else beta * start)


@decomposition("addmm", "baddbmm", "addmv")
def addmm(start: Tensor, x: Tensor, y: Tensor, **factors: float) -> Tensor:
    return _add_product(start, x.bmm(y) if x.ndim == 3 else x @ y, **factors)


@decomposition("addbmm")
def addbmm(start: Tensor, x: Tensor, y: Tensor, **factors: float) -> Tensor:
    return _add_product(start, x.bmm(y).sum(0), **factors)


@decomposition("_trilinear")
def trilinear(*arguments: Any) -> Tensor:
    factors, summed = [], arguments[6]
    for factor, added in zip(arguments[:3], arguments[3:6], strict=True):
        for axis in sorted(added):
            factor = factor.unsqueeze(axis)
        factors.append(factor)
    return (factors[0] * factors[1] * factors[2]).sum(summed)


@lowering("_linalg_det")
def determinant(out: Any, x: Value) -> tuple[Value]:
    return (op("Det", x),)


@lowering("convolution")
def convolution(
    out: Tensor,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    def each(sizes: Sequence[int]) -> list[int]:
        return list(sizes) * ((x.ndim - 2) // len(sizes))

    window = {"strides": each(stride), "pads": 2 * each(padding), "dilations": each(dilation)}
    if transposed:
        window["output_padding"] = each(output_padding)
    return op("ConvTranspose" if transposed else "Conv", x, weight, bias, group=groups, **window)


def _normalize(
    x: Tensor, axes: int, epsilon: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    def lower(rows: Value, scale: Value | None, shift: Value | None) -> Value:
        scale = scale or full(x.shape[-axes:], 1, x.dtype)
        return op("LayerNormalization", rows, scale, shift, axis=-axes, epsilon=epsilon)

    return lowered(
        x, lower, x, *(each if each is None else each.to(x.dtype) for each in (weight, bias))
    )


@decomposition("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, ...]:
    return (_normalize(x, len(shape), epsilon, weight, bias),)


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * along_channels(weight, x)
    return (scaled if bias is None else scaled + along_channels(bias, x)).to(x.dtype)


@decomposition("native_group_norm")
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor]:
    *_, groups, epsilon = rest
    rows = x.reshape(len(x), groups, -1)
    return (scale_and_shift(_normalize(rows, 1, epsilon, None, None).view(x.shape), weight, bias),)


def batch_norm_inputs(x: Value, *vectors: Value | None) -> list[Value | None]:
    weight, bias, *rest = vectors
    weight = weight or full(x.shape[1:2], 1, x.dtype)
    return [x, weight, bias or full(x.shape[1:2], 0, weight.dtype), *rest]


@decomposition("native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor]:
    """Layers that update buffers of the module are captured before they get here."""

    def lower(image: Value, *vectors: Value | None) -> Value:
        return op("BatchNormalization", *batch_norm_inputs(image, *vectors), epsilon=epsilon)

    if not training and mean is not None and variance is not None:
        return (lowered(x, lower, x, weight, bias, mean.detach(), variance.detach()),)

    # The importer knows this spelling, and leaves a short batch's padding out of the statistics.
    def with_own_statistics(image: Value, scale: Value | None, shift: Value | None) -> Value:
        axes = constant([0, *range(2, x.ndim)])
        own_mean = op("ReduceMean", image, axes)
        centred = op("Sub", image, own_mean)
        own_variance = op("ReduceMean", op("Mul", centred, centred), axes)
        return lower(image, scale, shift, reshape(own_mean, [-1]), reshape(own_variance, [-1]))

    if mean is not None and variance is not None:
        own_variance, own_mean = torch.var_mean(x.detach(), [0, *range(2, x.ndim)])
        mean.lerp_(own_mean.to(mean.dtype), momentum)
        variance.lerp_(own_variance.to(mean.dtype), momentum)
    return (lowered(x, with_own_statistics, x, weight, bias),)


@decomposition("_weight_norm_interface")
def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    norms = direction.square().sum(others, True).sqrt() if others else direction.abs()
    return direction * (size / norms), norms


@decomposition("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor]:
    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return lowered(x.new_empty(*x.shape[:-1], y.shape[-1]), lambda *v: op("MatMul", *v), x, y)

    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (
            each.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) for each in (key, value)
        )
    scores = multiply(query, key.mT) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is None:
        return (multiply(scores.softmax(-1), value),)
    # A row whose keys are all hidden gives zeros.
    return (multiply(torch.ops.aten._safe_softmax(scores + attn_mask.to(scores.dtype), -1), value),)
