"""Checks on the inputs. A known value raises at once, and a traced one gives a status."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._lax.reductions import every, greatest
from .method import Control
from .norm import ratio
from .problem import Problem
from .status import Status, first_failure

Check = tuple[jax.Array | bool, Status]


def known(value: Any) -> np.ndarray | None:
    """The value, unless it is traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return None
    return np.asarray(value)


def require(name: str, value: Any, valid: Callable[[np.ndarray], Any], rule: str) -> None:
    for leaf in jax.tree.leaves(value):
        number = known(leaf)
        if number is not None and not np.all(valid(number)):
            raise ValueError(f"{name} is {number}. {rule}")


def _rules(eps: float) -> list[tuple[str, Callable[[Any], Any], str, Status]]:
    """The names that each applies to, its test, its words and its status."""
    bad, step = Status.BAD_TOLERANCE, Status.BAD_STEP_CONTROL
    in_range = "It must be finite, and not negative."
    too_fine = f"That is below the precision of the state, {eps:.1e}. Loosen it"
    too_fine += ", or use float64." if eps > 1e-10 else "."
    return [
        ("rtol atol", lambda x: (x >= 0) & (x < np.inf), in_range, bad),
        ("rtol", lambda x: (x == 0) | (x >= eps / 2), too_fine, Status.TOLERANCE_TOO_SMALL),
        ("first_step max_step fixed_step", lambda h: h > 0, "A step size must be positive.", step),
        ("safety", lambda x: (x > 0) & (x <= 1), "It must lie in (0, 1].", step),
        ("shrink", lambda x: (x > 0) & (x < 1), "It must lie in (0, 1).", step),
        ("growth", lambda x: x >= 1, "It must be at least 1.", step),
    ]


def check_controls(given: dict[str, Any], eps: float) -> None:
    for names, valid, rule, _ in _rules(eps):
        for name in (prefix + name for name in names.split() for prefix in ("", "backward_")):
            require(name, given.get(name), valid, rule)


def control_checks(control: Control, eps: float, **more: Any) -> list[Check]:
    given = vars(control) | more
    checks: list[Check] = [
        (~every(valid(given[name])), status)
        for names, valid, _, status in _rules(eps)
        for name in names.split()
        if isinstance(given.get(name), jax.Array)
    ]
    return [(~every(control.rtol + control.atol > 0), Status.BAD_TOLERANCE), *checks]


def input_status(problem: Problem, y0: jax.Array, slope: jax.Array) -> jax.Array:
    ts, first_step = problem.clock.whole.sign * problem.start.ts, problem.start.first_step
    timely = every(ts[1:] >= ts[:-1]) & every(jnp.isfinite(ts))
    if problem.system.jump_times is not None:
        timely &= ~jnp.any(jnp.isnan(problem.system.jump_times))
    if problem.settings.rounds_times:
        timely &= ~_lost_to_rounding(problem, *map(problem.norm.state, (y0, slope)))
    # The first step is chosen from this ratio too.
    size = ratio(y0, problem.norm.allowed(jnp.abs(y0)))
    controls = control_checks(problem.forward, problem.settings.eps, first_step=first_step)
    checks = (~timely, Status.BAD_TIMES), *controls, (jnp.isnan(size), Status.STATE_NOT_FINITE)
    return first_failure(jnp.int32(0), *checks)


def _lost_to_rounding(problem: Problem, y0: jax.Array, slope: jax.Array) -> jax.Array:
    """Whether the times are so late that their rounding is a hundredth of the solve, and would
    move the state by as much. Those near zero may be equal by intent."""
    ts = problem.start.ts
    spacing = float(jnp.finfo(ts.dtype).eps) * jnp.abs(ts[0])
    moves = greatest(jnp.abs(slope)) * spacing.astype(y0.dtype) > 1e-2 * greatest(jnp.abs(y0))
    return moves & (spacing > 1e-3) & (spacing > 2e-2 * jnp.abs(ts[-1] - ts[0]))
