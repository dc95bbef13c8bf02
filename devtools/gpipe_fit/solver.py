"""Least absolute error over positive numbers, by damped Gauss-Newton steps on their logarithms."""

from collections.abc import Callable, Mapping

import numpy as np

from gpipe_fit.model import Array, Values

# Below this, a residual counts by its square, which keeps the steps stable.
SMALL_RESIDUAL = 0.03


def minimise(
    residuals: Callable[[Values], Array],
    start: Values,
    stiffness: Mapping[str, float],
    ceilings: Values | None = None,
    weights: Array | None = None,
    most_steps: int = 40,
) -> dict[str, float]:
    """Changes the values that `stiffness` names, to minimise the mean absolute residual.

    Moving one by a factor of e from its start costs as much as a mean residual of its stiffness, so
    what the measurements do not decide stays where it was.
    """
    names = list(stiffness)
    springs = np.array([stiffness[name] for name in names])
    origin = np.array([start[name] for name in names])

    def values_at(point: Array) -> dict[str, float]:
        return {**start, **dict(zip(names, (origin * np.exp(point)).tolist(), strict=True))}

    highest = np.log(np.array([(ceilings or {}).get(name, np.inf) for name in names]) / origin)
    point = np.zeros(len(names))
    errors = residuals(start)
    shares = np.ones(len(errors)) / len(errors) if weights is None else weights / weights.sum()

    def cost_of(errors: Array, point: Array) -> float:
        return float(shares @ np.hypot(errors, SMALL_RESIDUAL) + springs @ point**2)

    damping, nudge = 1e-2, 3e-2
    for _ in range(most_steps):
        moved = [residuals(values_at(point + nudge * axis)) for axis in np.eye(len(names))]
        slopes = (np.array(moved) - errors) / nudge
        weighted = slopes * shares / np.hypot(errors, SMALL_RESIDUAL)
        curvature = weighted @ slopes.T + np.diag(2 * springs)
        gradient = weighted @ errors + 2 * springs * point
        # What presses against its ceiling takes no part in the step.
        held = 1e9 * ((point >= highest) & (gradient < 0))
        cost = cost_of(errors, point)
        for _ in range(8):
            step = np.linalg.solve(curvature + np.diag(damping + held), gradient)
            trial = np.minimum(point - np.clip(step, -1, 1), highest)
            trial_errors = residuals(values_at(trial))
            if cost_of(trial_errors, trial) < cost:
                point, errors, damping = trial, trial_errors, damping / 4
                break
            damping *= 6
        if cost - cost_of(errors, point) < 1e-4 * cost:
            break
    return values_at(point)
