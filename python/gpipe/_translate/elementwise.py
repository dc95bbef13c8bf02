"""Ops that treat each element alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpipe._graph import Untranslatable, Value, cast, constant, expand, full, op
from gpipe._translate.table import (
    DECOMPOSITIONS,
    LOWERINGS,
    decomposition,
    floats,
    lowering,
    with_gradient_of,
)

Operand = Value | float
Lowering = Callable[..., Value]


def operand(x: Operand, dtype: torch.dtype) -> Value:
    return cast(x, dtype) if isinstance(x, Value) else constant(x, dtype)


def _arithmetic(kind: str, **attributes: object) -> Lowering:
    def lower(out: Tensor, *arguments: Operand) -> Value:
        dtype = torch.int32 if out.dtype == torch.bool else out.dtype
        operands = [cast(operand(x, out.dtype), dtype) for x in arguments]
        return cast(op(kind, *operands, **attributes), out.dtype)

    return lower


for _name in (
    "abs neg relu exp log sqrt tanh erf sigmoid sin cos tan asin acos atan sinh cosh asinh acosh "
    "atanh reciprocal sign"
).split():
    LOWERINGS[_name] = _arithmetic(_name.capitalize())
LOWERINGS |= {
    "sgn": _arithmetic("Sign"),
    "maximum": _arithmetic("Max"),
    "minimum": _arithmetic("Min"),
    "mul": _arithmetic("Mul"),
    "pow": _arithmetic("Pow"),
    "fmod": _arithmetic("Mod", fmod=1),
}


def _rounding(kind: str) -> Lowering:
    return lambda out, x: op(kind, x) if x.dtype.is_floating_point else x


LOWERINGS |= {"floor": _rounding("Floor"), "ceil": _rounding("Ceil")}
LOWERINGS["round.default"] = _rounding("Round")


def _linear(kind: str, swaps: bool = False) -> Lowering:
    def lower(out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Value:
        x, y = (y, x) if swaps else (x, y)
        return _arithmetic(kind)(out, x, y if alpha == 1 else _arithmetic("Mul")(out, y, alpha))

    return lower


LOWERINGS |= {"add": _linear("Add"), "sub": _linear("Sub"), "rsub": _linear("Sub", swaps=True)}


@lowering("div")
def divide(out: Tensor, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None or (rounding_mode == "trunc" and not out.is_floating_point()):
        return _arithmetic("Div")(out, x, y)
    if rounding_mode == "trunc":
        quotient = _arithmetic("Div")(out, x, y)
        return op("Mul", op("Sign", quotient), op("Floor", op("Abs", quotient)))
    # What is left after the exact remainder is a multiple of the divisor.
    quotient = _arithmetic("Div")(out, _arithmetic("Sub")(out, x, remainder(out, x, y)), y)
    return _rounding("Round")(out, quotient)


@lowering("floor_divide")
def floor_divide(out: Tensor, x: Operand, y: Operand) -> Value:
    return divide(out, x, y, "floor")


@lowering("remainder")
def remainder(out: Tensor, x: Operand, y: Operand) -> Value:
    if not out.is_floating_point():
        return _arithmetic("Mod")(out, x, y)
    divisor, rest = operand(y, out.dtype), _arithmetic("Mod", fmod=1)(out, x, y)
    signs = op("Mul", op("Sign", rest), op("Sign", divisor))
    return op("Where", op("Less", signs, constant(0, out.dtype)), op("Add", rest, divisor), rest)


def _common_type(x: Operand, y: Operand) -> torch.dtype:
    stand_ins = [
        torch.empty([1] * min(each.ndim, 1), dtype=each.dtype) if isinstance(each, Value) else each
        for each in (x, y)
    ]
    dtype = torch.result_type(*stand_ins)
    # A scalar may lie outside a narrow type.
    return dtype if dtype.is_floating_point or dtype == torch.int64 else torch.int64


def _comparison(kind: str) -> Lowering:
    def lower(out: Tensor, x: Operand, y: Operand) -> Value:
        dtype = _common_type(x, y)
        return op(kind, operand(x, dtype), operand(y, dtype))

    return lower


LOWERINGS |= {
    "eq": _comparison("Equal"),
    "ne": lambda *arguments: op("Not", _comparison("Equal")(*arguments)),
    "gt": _comparison("Greater"),
    "le": _comparison("LessOrEqual"),
    "ge": _comparison("GreaterOrEqual"),
}


@lowering("lt")
def less(out: Tensor, x: Operand, y: Operand) -> Value:
    # LayerDrop draws a number even at a rate of 0, which none is below.
    is_draw = isinstance(x, Value) and x.node.op == "RandomUniformLike"
    if is_draw and not isinstance(y, Value) and y <= 0:
        return full(out.shape, False, torch.bool)
    return _comparison("Less")(out, x, y)


def _logic(kind: str) -> Lowering:
    return lambda out, *arguments: op(kind, *(operand(x, torch.bool) for x in arguments))


def _bitwise(kind: str) -> Lowering:
    def lower(out: Tensor, *arguments: Operand) -> Value:
        exact = _logic(kind) if out.dtype == torch.bool else _arithmetic(f"Bitwise{kind}")
        return exact(out, *arguments)

    return lower


for _kind in ("And", "Or", "Xor", "Not"):
    LOWERINGS[f"logical_{_kind.lower()}"] = _logic(_kind)
    LOWERINGS[f"bitwise_{_kind.lower()}"] = _bitwise(_kind)


@decomposition("bitwise_left_shift", "__lshift__")
def shift_left(x: Tensor, distance: Tensor | int) -> Tensor:
    return x * 2**distance


@decomposition("bitwise_right_shift", "__rshift__")
def shift_right(x: Tensor, distance: Tensor | int) -> Tensor:
    return x // 2**distance


@lowering("isnan")
def isnan(out: Tensor, x: Value) -> Value:
    return op("IsNaN", x) if x.dtype.is_floating_point else full(out.shape, False, torch.bool)


@lowering("where.self")
def where(out: Tensor, condition: Value, x: Operand, y: Operand) -> Value:
    return op("Where", cast(condition, torch.bool), operand(x, out.dtype), operand(y, out.dtype))


@lowering("masked_fill")
def masked_fill(out: Tensor, x: Value, mask: Value, fill: Operand) -> Value:
    return where(out, mask, fill, x)


@lowering("clamp", "clamp_min")
def clamp(out: Tensor, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    # The input has the gradient at a bound too.
    x = cast(x, out.dtype)
    for bound, beyond in [(min, "Less"), (max, "Greater")]:
        if bound is not None:
            limit = operand(bound, out.dtype)
            replaces = op(beyond, x, limit)
            if isinstance(bound, Value) and out.is_floating_point():
                replaces = op("Or", replaces, op("IsNaN", limit))
            x = op("Where", replaces, limit, x).like(out.dtype, out.shape)
    return expand(x, out.shape)


@lowering("clamp_max")
def clamp_max(out: Tensor, x: Value, max: Operand) -> Value:
    return clamp(out, x, None, max)


@lowering("gelu")
def gelu(out: Tensor, x: Value, approximate: str = "none") -> Value:
    return op("Gelu", x, approximate=approximate)


@lowering("leaky_relu")
def leaky_relu(out: Tensor, x: Value, slope: float = 0.01) -> Value:
    return op("LeakyRelu", x, alpha=float(slope))


@lowering("silu")
def silu(out: Tensor, x: Value) -> Value:
    return op("Mul", x, op("Sigmoid", x))


@lowering("rsqrt")
def rsqrt(out: Tensor, x: Value) -> Value:
    return op("Reciprocal", op("Sqrt", cast(x, out.dtype)))


@lowering("mish")
def mish(out: Tensor, x: Value) -> Value:
    return op("Mish", x)


@decomposition("hardtanh")
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    # Unlike `clamp`, it has no gradient at a bound, and ReLU6 often meets 0.
    return x.masked_fill(x <= low, low).masked_fill(x >= high, high)


DECOMPOSITIONS["hardsigmoid"] = lambda x: hardtanh(x + 3, 0, 6) / 6
DECOMPOSITIONS["hardswish"] = lambda x: x * (hardtanh(x + 3, 0, 6) / 6)
DECOMPOSITIONS["log2"] = lambda x: x.log() / math.log(2)
DECOMPOSITIONS["log10"] = lambda x: x.log() / math.log(10)
DECOMPOSITIONS["exp2"] = lambda x: 2.0 ** floats(x)
DECOMPOSITIONS["trunc"] = lambda x: torch.where(x < 0, x.ceil(), x.floor())
DECOMPOSITIONS["frac"] = lambda x: x - x.trunc()
DECOMPOSITIONS["isinf"] = lambda x: x.abs() == math.inf
DECOMPOSITIONS["signbit"] = lambda x: (x < 0) | (1 / x < 0)
DECOMPOSITIONS["fmax"] = lambda x, y: torch.where((x >= y) | y.isnan(), x, y)
DECOMPOSITIONS["fmin"] = lambda x, y: torch.where((x <= y) | y.isnan(), x, y)
DECOMPOSITIONS["angle"] = lambda x: torch.where(x.isnan(), x.detach(), (x < 0) * math.pi)


@decomposition("log1p")
def log1p(x: Tensor) -> Tensor:
    # The logarithm of the rounded sum, corrected by what the rounding lost.
    total = 1 + floats(x)
    lost = torch.where((total > 0.5) & (total < 2), (x - (total - 1)) / total, 0)
    return total.log() + lost.detach()


@decomposition("expm1")
def expm1(x: Tensor) -> Tensor:
    half, plain = (x / 2).tanh(), x.exp() - 1
    return with_gradient_of(torch.where(x.abs() < 1, 2 * half / (1 - half), plain), plain)


@decomposition("erfc")
def erfc(x: Tensor) -> Tensor:
    # 1 - erf cancels in the tail, where Laplace's continued fraction converges.
    far = x.abs().clamp_min(1.5)
    fraction = far
    for term in range(24, 0, -1):
        fraction = far + term / 2 / fraction
    tail = (-far * far).exp() / (fraction * math.sqrt(math.pi))
    return with_gradient_of(torch.where(x > 1.5, tail, 1 - x.erf()), -x.erf())


@decomposition("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    is_linear = x * beta > threshold
    return torch.where(is_linear, x, (x * beta).masked_fill(is_linear, 0).exp().log1p() / beta)


@decomposition("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * (x.clamp_max(0) * input_scale).expm1())


@decomposition("celu")
def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@decomposition("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    odds = (-x.abs()).exp()
    return x.minimum(x.new_zeros(())) - odds.log1p(), odds


@decomposition("logaddexp")
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(x, y), -1).logsumexp(-1)


@decomposition("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    larger = x.abs().maximum(y.abs()).detach()
    scale = torch.where((larger == 0) | larger.isinf(), 1, larger)
    return ((x / scale) ** 2 + (y / scale) ** 2).sqrt() * scale


@decomposition("atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    half_turn = torch.where(y.signbit(), -math.pi, math.pi)
    angle = torch.where(y == 0, 0, y / x).atan() + torch.where(x.signbit(), half_turn, 0)
    squares = x * x + y * y
    squares = squares.masked_fill(squares == 0, 1)
    return with_gradient_of(angle, y * (x / squares).detach() - x * (y / squares).detach())


@decomposition("xlogy.Tensor")
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    # Where `x` is 0 and the logarithm has no value, neither has a gradient.
    return x * torch.where((x == 0) & (y <= 0), 1, y).log()


@decomposition("sinc")
def sinc(x: Tensor) -> Tensor:
    angle = math.pi * x.masked_fill(x == 0, 1)
    return torch.where(x == 0, 1, angle.sin() / angle)


@decomposition("lerp")
def lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    gap = end - start
    is_near = torch.as_tensor(weight).abs() < 0.5
    return torch.where(is_near, start + weight * gap, end - gap * (1 - weight))


@decomposition("rrelu_with_noise")
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *_: Any,
) -> Tensor:
    if training:
        raise Untranslatable("draws random slopes")
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
