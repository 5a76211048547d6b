"""Follows the flow over ever longer windows of time, until it settles or shows that it will not."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import batched_together, loop, select
from adjoint._trees import PyTree

from .._algebra.jacobian import uneven
from .._compiled import compiled
from .._forward.passes import solve_forward
from .._forward.summary import summarise
from .._problem.clock import endless, make_clock
from .._problem.problem import Problem
from .._problem.status import Report, Status, first_failure
from .equilibrium import Finding, examine
from .laws import Laws
from .motion import Landmarks, Motion
from .sensitivity import Sensitivity

SAVES = np.array([0, *np.sort(uneven(62)) - 1, 1])
"""As shares of a window. They show how far the state moves, and whether it turns back."""

_SUMMED = "attempts", "t", "steps", "evaluations"

_WINDOWS_AT_REST = 10
"""A state that has not settled is given up once it has hardly moved in so many."""


class Found(NamedTuple):
    root: jax.Array
    laws: Laws
    sensitivity: Sensitivity


class _Search(NamedTuple):
    y: jax.Array
    motion: Motion
    landmarks: Landmarks
    finding: Finding
    report: Report
    length: jax.Array
    """Of the next window, or zero before the first."""
    is_over: jax.Array


def _window(problem: Problem, y: jax.Array, length: jax.Array, growth: jax.Array) -> PyTree:
    """The states within it, the last one reached, and a report. A long implicit step would damp
    a mode that grows."""
    ts = problem.start.ts * length
    longest = jnp.maximum(jnp.minimum(length / 8, 0.5 / growth), jnp.finfo(ts.dtype).tiny)
    most = jnp.asarray(problem.forward.max_steps) // 8 + 16
    problem = dataclasses.replace(
        problem,
        start=problem.start._replace(ts=ts, clock=make_clock(ts, None)),
        forward=dataclasses.replace(problem.forward, max_step=longest, max_steps=most),
    )
    values, record = compiled("search for a steady state", solve_forward, problem, y, False)
    return values.ys, record.point.y, summarise(problem, y, record).report


def _advance(problem: Problem, y0: jax.Array, search: _Search, active: jax.Array) -> _Search:
    time, limit = search.length.dtype, jnp.asarray(problem.forward.max_steps)
    y = search.motion.on_own_side(search.y)
    finding = examine(problem, y0, y, search.motion.peak, search.landmarks.states)
    growth, fastest = finding.fastest_growing.astype(time), finding.fastest.astype(time)
    wanted = select(search.length > 0, search.length, select(fastest > 0, 4 / fastest, 1))
    is_stuck = finding.is_unstable & finding.is_on_it
    goes_on = active & ~finding.is_settled & ~is_stuck
    length = select(goes_on, jnp.minimum(wanted, 100 / growth), 0)
    ys, y, last = _window(problem, search.y + goes_on * finding.nudge, length, growth)

    counts = {name: getattr(search.report, name) + getattr(last, name) for name in _SUMMED}
    used, is_huge = counts["attempts"], jnp.abs(y).max() > jnp.finfo(y.dtype).max ** 0.25
    # A window that ran out of steps, or out of the resolution of its time, is followed by another.
    is_cut = jnp.isin(last.status, np.array([Status.MAX_STEPS, Status.STIFF]))
    is_coarse = jnp.isin(last.status, np.array([Status.STEP_TOO_SMALL, Status.BLOW_UP]))
    is_cut |= is_coarse & (last.steps > 8) & ~is_huge
    ys = jnp.where(last.status == 0, ys, jnp.stack([search.y, y])[np.sign(SAVES).astype(int)])
    motion = search.motion.after(ys, used < limit // 8)
    is_spent, is_endless = used >= limit, wanted > min(endless(y) ** 1.5, 1e60)
    rises = jnp.any((jnp.abs(y) >= 0.999 * motion.peak) & (motion.shares > motion.stillness))
    is_idle = is_spent & is_cut & (motion.shares.max() < 1e3 * motion.stillness)
    is_idle |= motion.resting >= _WINDOWS_AT_REST
    blows_up = (is_endless | (is_spent & is_huge)) & rises
    status = first_failure(
        select(is_cut | ~goes_on, 0, last.status),
        (is_stuck | (is_idle & finding.is_unstable), Status.UNSTABLE),
        (blows_up | (is_spent & motion.oscillates(1e6, jnp.inf)), Status.BLOW_UP),
        (is_idle | is_endless, Status.DEGENERATE),
        ((used > limit // 2) & motion.oscillates(0.5, 1e3), Status.LIMIT_CYCLE),
        (is_spent, Status.MAX_STEPS),
    )
    report = search.report._replace(status=select(finding.is_settled, 0, status), **counts)
    # An oscillation takes steps in proportion to the time, and a window has only so many.
    room = jnp.clip((limit // 12).astype(time) / last.attempts.astype(time), 1, 4)
    following = jnp.maximum(wanted, room * length)
    following = select(is_cut & (length == wanted) & (last.t > 0), 0.7 * last.t, following)
    landmarks = search.landmarks.after(ys, finding.laws.conserved, motion.peak)
    landmarks = select(goes_on, landmarks, search.landmarks)
    after = _Search(y, motion, landmarks, finding, report, following, ~goes_on | (status != 0))
    # A sample that has settled stays where it is, and so finds the same again.
    return select(active, after, search._replace(finding=finding))


@eqx.filter_jit
def search(problem: Problem, y0: jax.Array) -> tuple[Found, Report]:
    def one(problem: Problem, y0: jax.Array) -> tuple[Found, Report]:
        zero, none, no = jnp.zeros_like(problem.clock.start), jnp.int32(0), jnp.bool_(False)
        report = Report(none, none, zero, zero, zero + endless(zero), none, none, no)
        landmarks = Landmarks.at(y0)
        shapes = jax.eval_shape(examine, problem, y0, y0, y0, landmarks.states)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        zeros = jnp.zeros_like(y0)
        motion = Motion(y0, zeros, zeros, zeros != 0, none)
        start = batched_together(_Search(y0, motion, landmarks, blank, report, zero, no))
        end = loop(lambda x: ~x.is_over, lambda *x: _advance(problem, y0, *x), start)
        sensitivity = Sensitivity.of(problem, end.finding.laws)
        status = first_failure(end.report.status, (sensitivity.hides_a_reaction, Status.DEGENERATE))
        found = Found(end.finding.root, end.finding.laws, sensitivity)
        return found, end.report._replace(status=status)

    return problem.per_sample(one, y0)
