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


class _Motion(NamedTuple):
    """What the windows so far have shown."""

    extreme: jax.Array
    """The value of each entry that was furthest from zero."""
    swing: jax.Array
    """The range of each entry in the last window."""
    early_swing: jax.Array
    """That in an early window in which it turned back, to see whether it is dying down."""
    turns: jax.Array
    resting: jax.Array
    """For how many windows it has hardly moved."""

    @property
    def peak(self) -> jax.Array:
        return jnp.abs(self.extreme)

    @property
    def shares(self) -> jax.Array:
        return jnp.where(self.peak > 0, self.swing / self.peak, 0)

    @property
    def stillness(self) -> float:
        return max(1e-6, 100 * float(jnp.finfo(self.peak.dtype).eps))

    def after(self, ys: jax.Array, is_early: jax.Array) -> "_Motion":
        low, high = jnp.minimum(ys.min(0), self.extreme), jnp.maximum(ys.max(0), self.extreme)
        new = self._replace(extreme=jnp.where(high >= -low, high, low), swing=jnp.ptp(ys, 0))
        travel, eps = jnp.abs(jnp.diff(ys, axis=0)).sum(0), float(jnp.finfo(ys.dtype).eps)
        turns = (travel > 2.5 * new.swing) & (new.shares > 100 * self.stillness)
        # A slow drift is not rest: it moves further in each window.
        most = jnp.minimum(1.5 * self.shares.max() + 16 * eps, self.stillness)
        is_first = turns.any() & (is_early | ~self.early_swing.any())
        return new._replace(
            early_swing=select(is_first, new.swing, self.early_swing),
            turns=turns & ~is_first,
            resting=select(new.shares.max() <= most, self.resting + 1, 0),
        )

    def on_own_side(self, y: jax.Array) -> jax.Array:
        """An entry that dies out can overshoot zero by its error, to where a field is clipped."""
        is_tiny = jnp.abs(y) < self.stillness / 10 * self.peak
        return jnp.where(is_tiny, jnp.copysign(y, self.extreme), y)

    def oscillates(self, least: float, most: float) -> jax.Array:
        """Whether the swing has changed by a factor within these bounds."""
        ratio = self.swing / self.early_swing
        return jnp.any(self.turns & (ratio > least) & (ratio < most))


class _Search(NamedTuple):
    y: jax.Array
    motion: _Motion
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
    finding = examine(problem, y0, search.motion.on_own_side(search.y), search.motion.peak)
    growth, fastest = finding.fastest_growing.astype(time), finding.fastest.astype(time)
    wanted = select(search.length > 0, search.length, select(fastest > 0, 4 / fastest, 1))
    is_stuck = finding.is_unstable & finding.is_on_it
    goes_on = active & ~finding.is_settled & ~is_stuck
    length = select(goes_on, jnp.minimum(wanted, 100 / growth), 0)
    ys, y, last = _window(problem, search.y, length, growth)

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
    status = first_failure(
        select(is_cut | ~goes_on, 0, last.status),
        (is_stuck | (is_idle & finding.is_unstable), Status.UNSTABLE),
        (
            ((is_endless | (is_spent & is_huge)) & rises)
            | (is_spent & motion.oscillates(1e6, jnp.inf)),
            Status.BLOW_UP,
        ),
        (is_idle | is_endless, Status.DEGENERATE),
        ((used > limit // 2) & motion.oscillates(0.5, 1e3), Status.LIMIT_CYCLE),
        (is_spent, Status.MAX_STEPS),
    )
    report = search.report._replace(status=select(finding.is_settled, 0, status), **counts)
    # An oscillation takes steps in proportion to the time, and a window has only so many.
    room = jnp.clip((limit // 12).astype(time) / last.attempts.astype(time), 1, 4)
    following = jnp.maximum(wanted, room * length)
    following = select(is_cut & (length == wanted) & (last.t > 0), 0.7 * last.t, following)
    after = _Search(y, motion, finding, report, following, ~goes_on | (status != 0))
    # A sample that has settled stays where it is, and so finds the same again.
    return select(active, after, search._replace(finding=finding))


@eqx.filter_jit
def search(problem: Problem, y0: jax.Array) -> tuple[Found, Report]:
    def one(problem: Problem, y0: jax.Array) -> tuple[Found, Report]:
        zero, none, no = jnp.zeros_like(problem.clock.start), jnp.int32(0), jnp.bool_(False)
        report = Report(none, none, zero, zero, zero + endless(zero), none, none, no)
        shapes = jax.eval_shape(examine, problem, y0, y0, y0)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        zeros = jnp.zeros_like(y0)
        motion = _Motion(y0, zeros, zeros, zeros != 0, none)
        start = batched_together(_Search(y0, motion, blank, report, zero, no))
        end = loop(lambda x: ~x.is_over, lambda *x: _advance(problem, y0, *x), start)
        sensitivity = Sensitivity.of(problem, end.finding.laws)
        status = first_failure(end.report.status, (sensitivity.hides_a_reaction, Status.DEGENERATE))
        return Found(end.finding.root, end.finding.laws, sensitivity), end.report._replace(
            status=status
        )

    return problem.per_sample(one, y0)
