"""What limits a forward step besides its error estimate."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import loop, select, when
from adjoint._trees import PyTree

from .._lax.reductions import every
from .._problem.clock import Window
from .._problem.method import Rate, Trial
from .._problem.norm import magnitude, ratio
from .._problem.problem import Problem
from .._switches.pulses import SAMPLES, STATE_SAMPLES, approach, is_too_long
from .explicit import combine

_LOBATTO_NODES = np.array([0, 0.5 - 0.5 / np.sqrt(5), 0.5 + 0.5 / np.sqrt(5), 1])
_LOBATTO_WEIGHTS = np.array([1, 5, 5, 1]) / 12


def short_of_pulses(problem: Problem, window: Window, s: jax.Array, h: jax.Array) -> jax.Array:
    """The step `h` from `s`, in either direction, halved until it passes over no narrow pulse."""
    field, eps = problem.system.field.primal, float(jnp.finfo(s.dtype).eps)
    if problem.forward.fixed_step is not None or not field.structure.may_have_pulse:
        return h
    least = eps * jnp.maximum(jnp.abs(window.origin + s), eps * problem.clock.span)
    back = jnp.clip(jnp.sign(h) * (window.origin + s - select(h > 0, window.low, window.high)), 0)
    earlier = jnp.sign(h) * (least * np.array([0, 4], s.dtype) - jnp.minimum(back, 1024 * least))

    def halve(carry: PyTree, active: jax.Array) -> PyTree:
        h, _ = carry
        offsets = jnp.append(earlier, h * SAMPLES.astype(h.dtype))
        too_long = is_too_long(field.time_measures, jax.vmap(window.time)(s + offsets))
        too_long = problem.agreed((too_long & active & (jnp.abs(h) > least)).astype(jnp.int32))
        return select(too_long > 0, h / 2, h), too_long

    return loop(lambda carry: carry[1] > 0, halve, (h, jnp.int32(1)))[0]


def bump_ratio(
    problem: Problem, window: Window, s: jax.Array, end: jax.Array, trial: Trial
) -> jax.Array:
    """Above 1, the step is long enough to have passed over a narrow bump in the state."""
    method, h = problem.forward.method, end - s

    def measures(at: jax.Array) -> list[jax.Array]:
        y = barrier(method.interpolate(trial.curve, s, end, at))
        return problem.system.field.primal.state_measures(window.time(at), y)

    moved = approach(jax.vmap(measures)(s + h * STATE_SAMPLES.astype(h.dtype)))
    return select(_can_shrink(problem, s, h), moved.astype(trial.y.dtype) ** method.order(), 0)


def _can_shrink(problem: Problem, s: jax.Array, h: jax.Array) -> jax.Array:
    return h > 16 * float(jnp.finfo(h.dtype).eps) * jnp.maximum(jnp.abs(s), problem.clock.span)


def with_defect(
    problem: Problem, rate: Rate, s: jax.Array, end: jax.Array, trial: Trial
) -> jax.Array:
    """The step's error, raised to a tenth of how far its interpolant is from obeying the equation.

    Across a steep layer, an embedded estimate can be a thousand times too small. The defect is not,
    and on a smooth step it is the smaller of the two.
    """
    h = end - s
    at = s + h / 8
    along = functools.partial(problem.forward.method.interpolate, trial.curve, s, end)
    state, change = barrier(jax.jvp(along, (at,), (h,)))
    defect = (h.astype(state.dtype) * rate(at, state) - change) / 10
    return barrier(jnp.where(jnp.abs(defect) > jnp.abs(trial.error), defect, trial.error))


def unstuck(rate: Rate, s: jax.Array, end: jax.Array, y: jax.Array, trial: Trial) -> Trial:
    """A linearly implicit step takes a layer that is narrower than one rounding error for an
    equilibrium, and stays on it. An entry whose field is much the same just beyond is moved on, and
    the motion that it missed counts as an error."""

    def check(found: PyTree) -> PyTree:
        f = rate(s, y)
        beyond = y + 4 * float(jnp.finfo(y.dtype).eps) * jnp.abs(y) * jnp.sign(f)
        further = rate(s, jnp.where(stays, beyond, y))
        is_stuck = stays & (further * jnp.sign(f) > 0) & (jnp.abs(further) < 3 * jnp.abs(f))
        missed = (end - s).astype(y.dtype) * f
        return select(is_stuck & (jnp.abs(missed) > jnp.abs(beyond - y)), (beyond, missed), found)

    stays = (trial.y == y) & (y != 0)
    moved, error = when(~every(~stays), check, (trial.y, trial.error))
    return trial._replace(y=moved, error=error)


def error_per_unit_step(
    problem: Problem, s: jax.Array, h: jax.Array, y: jax.Array, trial: Trial
) -> jax.Array:
    """The ratio of a step's error to a small share of how far it moved the state.

    A step across a steep layer meets its tolerance once it is short, though it has no idea of the
    layer. A derivative needs the way through, and this ratio falls only once that is resolved.
    """
    norm, eps, span = problem.norm, problem.settings.eps, problem.clock.span
    whole, share = magnitude(y, trial.y), 10 * problem.least_jump
    size, allowed = norm.state(whole), norm.state(norm.allowed(whole))
    slowest = (share * size + 100 * allowed) * (10 * h / span).astype(y.dtype)
    allowed = share * jnp.abs(norm.state(trial.y - y)) + slowest
    # Beside an implicit method the costate reads the state from these steps, and feels their error.
    allowed = allowed / (30 if problem.forward.method.implicit else 1) + 8 * eps * size
    leaves = [(start, stop) for start, stop in norm.leaves if stop <= norm.state_size]
    error = problem.of_differential(norm.state(trial.error))
    return select(_can_shrink(problem, s, h), ratio(error, allowed, leaves), 0)


def unexplained_change(
    problem: Problem, window: Window, point: PyTree, end: jax.Array, trial: Trial
) -> tuple[jax.Array, jax.Array | None]:
    """The check for missed jumps in forward mode, and the new `Point.mismatch`.

    Along a step, the field changes by the integral of its derivative, unless it has a jump or a
    layer that the tangent did not see. This is the ratio of what is left.
    """
    (field, size), primal = cast(Any, problem.system.field).lower, problem.system.field.primal
    method, s, h, dtype = problem.forward.method, point.s, end - point.s, point.y.dtype
    rate = window._replace(mode=window.mode and window.mode._replace(unlock=None)).rate(field)
    # Where the field has no tangent in time, the path is taken at one time.
    is_frozen = primal.structure.lacks_time_derivative or any(
        node.name == "custom_vjp_call" for node in primal.structure.of_time
    )

    def along(at: jax.Array) -> jax.Array:
        y = method.interpolate(trial.curve, s, end, at)
        # To the last bit, or a jump could lie between this step's end and the next one's start.
        exact = jax.lax.stop_gradient(select(at == end, trial.y, select(at == s, point.y, y)))
        return rate(s + h / 2 if is_frozen else at, (exact + (y - jax.lax.stop_gradient(y)))[:size])

    def check(_: PyTree) -> PyTree:
        nodes = jnp.append(s + h * _LOBATTO_NODES[:-1].astype(h.dtype), end)
        values, slopes = jax.vmap(lambda at: jax.jvp(along, (at,), (h,)))(nodes)
        left = jnp.abs(values[-1] - values[0] - combine(_LOBATTO_WEIGHTS, slopes))
        left, slope = (jnp.where(jnp.isfinite(x), x, 0) for x in (left, jnp.abs(slopes).max(0)))
        state, span = magnitude(point.y, trial.y), problem.clock.span
        # A stiff field magnifies the rounding of the state, by about the pace of the steps.
        pace = jnp.minimum(1 / h, 10 * (point.progress.steps + 10).astype(h.dtype) / span)
        allowed = problem.least_jump * (magnitude(values[0], values[-1]) + slope) / 2
        allowed += problem.norm.allowed(state)[:size] * (10 / span).astype(dtype)
        allowed += state[:size] * (16 * problem.settings.eps * pace).astype(dtype)
        blur = slope * (problem.clock.rounding(end) / h).astype(dtype)
        allowed += blur
        # A layer that is only a few rounding errors wide has no shape left.
        speed = jnp.abs(values).max(0) + (point.peak[:size] * pace.astype(dtype)) / 10
        is_blurred = blur / 8 > problem.most_blur * speed + allowed - blur
        # A field's domain may end where a step does, but not within one.
        is_blurred |= ~jnp.isfinite(slopes[1] + slopes[2])
        left = problem.of_differential(jnp.where(is_blurred, left + 100 * allowed, left))
        if point.mismatch is not None:
            long_enough = h > 30 * problem.clock.rounding(end)
            allowed += 3 * select(long_enough, h, 0).astype(dtype) * point.mismatch[:size]
        leaves = [(start, stop) for start, stop in problem.norm.leaves if stop <= size]
        mismatch = jnp.pad(left / h.astype(dtype), (0, len(state) - size))
        return ratio(left, allowed, leaves), None if point.mismatch is None else mismatch

    passed = jnp.zeros((), dtype), point.mismatch
    is_suspect = jnp.bool_(True)
    if primal.is_smooth:
        times = jax.vmap(window.time)(jnp.stack([s, end]))
        states = jnp.stack([point.y, trial.y])[:, : primal.size]
        is_suspect = primal.turns_sharply(times, states, problem.backward.rtol)
    if method.implicit:
        # It magnifies the error of the interpolant too. Only a step that has closed in is checked.
        is_suspect &= h < 1e4 * float(jnp.finfo(h.dtype).eps) * jnp.maximum(
            jnp.abs(s), 1e-4 * problem.clock.span
        )
    return when(is_suspect, check, passed)
