"""The default gradient of a continuous field: the discrete adjoint, while it proves accurate.

A second cotangent goes back through the same stages. Each step seeds it with the derivative of
the method's own error estimate, so it gathers the costate's error as that grows or fades, and
gives each step's error in the integral. If a stretch ends with too much of either, the continuous
adjoint does it again, and then does the rest of the solve.

Whole stretches are judged, because a derivative's local error is typically 5 to 15 times the
state's, so that most single steps would fail, while its global error is about the same.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier, decided_once
from adjoint._tracing.loops import any_sample, batched_together, loop, select
from adjoint._trees import PyTree, add_cotangents

from .._forward.tape import Step
from .._lax.reductions import greatest, largest, total
from .._methods.stepping import Point
from .._problem.norm import SMALL_LEAF, magnitude, scaled
from .continuous import Augmented
from .discrete import Cotangents, ExplicitDiscrete, Seed
from .invariant import End
from .state import AdjointState, Stretch
from .stepper import Stepper

# Errors are those of the embedded method, in tolerances. Where steps resolve the costate, the true
# ones are under a third as large.
_ALLOWED, _ALLOWED_IF_SHORT, _ALLOWED_EACH_STEP = 60, 180, 2

_UNSIGNED = 3
"""The integral's errors are summed without their signs, and may come to this much more."""

_UNRESOLVED = 2e-3
"""Steps far too long give a relative estimate near 0.1 at any tolerance, or less by luck. So the
estimate must also be below this, times the number of steps that would all need that luck."""

_KINKED = 12
"""Across a kink, the estimate is typically this many times too small."""

_DIP = 4
"""An entry of the costate may be passing through zero, and counts as up to this much larger."""


class _Estimate(NamedTuple):
    """Of the error of the discrete steps so far."""

    error: list[jax.Array]
    """The integral's, as sizes: one for each entry of a small leaf, or for each larger leaf."""
    peak: list[jax.Array]
    """Likewise, the most that the integral has been."""
    earlier: jax.Array
    """The costate's relative error, summed over the stretches that are done."""
    steady: jax.Array
    """How many steps were about as long as the next. Those of a state at rest are not."""
    has_long_step: jax.Array
    """Whether the costate changed by more than itself in a step. If not, no estimate was luck."""
    discarded: jax.Array
    """The steps of the stretch that was refused, if one was."""


class _Sums(NamedTuple):
    continuous: PyTree
    discrete: PyTree
    estimate: _Estimate


class _Running(NamedTuple):
    """The costate's error and size within a stretch."""

    error: jax.Array
    largest_error: jax.Array
    size: jax.Array
    """Over the last step, whose length is `h`."""
    peak: jax.Array
    h: jax.Array
    misled: jax.Array
    """Whether a step did something that the estimate cannot be trusted to see."""


class _Carry(NamedTuple):
    state: AdjointState
    running: _Running
    estimate: _Estimate


class StepReuse(Stepper):
    """Goes back over the forward steps, until they prove too long."""

    def __init__(self, *parts: PyTree) -> None:
        super().__init__(*parts)
        self.continuous, self.discrete = Augmented(*parts), ExplicitDiscrete(*parts)
        self.rtol = self.rules.rtol.astype(self.adjoint.unit.dtype)
        self.groups = [group for packing in self.discrete.packings for group in packing.groups]

    def first_sums(self, point: Point, costate: jax.Array) -> _Sums:
        zeros, none = self.discrete.first_sums(point, costate), jnp.int32(0)
        sizes = self._sizes(zeros)
        estimate = _Estimate(sizes, sizes, jnp.zeros_like(self.rtol), none, jnp.bool_(False), none)
        return _Sums(self.continuous.first_sums(point, costate), zeros, estimate)

    def gradients(self, sums: _Sums) -> tuple[PyTree, PyTree]:
        parts = self.continuous.gradients(sums.continuous), self.discrete.gradients(sums.discrete)
        own, shared = (add_cotangents(self.discrete.field, *x) for x in zip(*parts, strict=True))
        return own, shared

    def evaluations(self, state: AdjointState) -> jax.Array:
        discarded = self.discrete.method.slopes * state.sums.estimate.discarded
        return self.continuous.evaluations(state) + discarded

    def step_back(self, state: AdjointState, stretch: Stretch) -> AdjointState:
        (own, discrete, estimate), zeros = state.sums, jnp.zeros_like(state.costate)
        running = _Running(zeros, zeros, zeros, own.peak, own.h, jnp.bool_(False))
        running, estimate, _ = batched_together((running, estimate, state.costate))
        start = _Carry(state._replace(sums=discrete), running, estimate)

        def unfinished(carry: _Carry) -> jax.Array:
            going = (carry.state.progress.status == 0) & (carry.state.s > stretch.floor)
            return going & (carry.estimate.discarded == 0) & ~carry.running.misled

        def attempt(last: tuple[_Carry, jax.Array], _: jax.Array) -> tuple[_Carry, jax.Array]:
            """A batch shares one integral. So if a sample is refused, the others go again."""
            discarded = last[0].estimate.discarded
            first = start._replace(estimate=estimate._replace(discarded=discarded))
            tried = loop(unfinished, lambda c, active: self._step(c, stretch, active), first)
            of_costate, of_integral, at_end = self._judge(tried.estimate, tried.running)
            steps = tried.state.progress.steps - state.progress.steps
            # A sample whose costate is wrong spoils the integral, which is then judged without it.
            is_spoiled = any_sample(~of_costate & (steps > 0))
            wasted = decided_once(select(of_costate & (of_integral | is_spoiled), 0, steps))
            found = tried.estimate._replace(
                earlier=estimate.earlier + at_end, discarded=discarded + wasted
            )
            return tried._replace(estimate=found), wasted > 0

        again = batched_together((jnp.bool_(True), zeros))[0]
        (state, running, found), _ = loop(lambda last: last[1], attempt, (start, again))
        rest = state._replace(sums=own._replace(peak=running.peak, h=running.h))
        ended = self.continuous.step_back(rest, stretch)
        return ended._replace(sums=_Sums(ended.sums, state.sums, found))

    def _step(self, carry: _Carry, stretch: Stretch, active: jax.Array) -> _Carry:
        (state, running, estimate), method = carry, self.discrete.method
        step = barrier(stretch.steps.at(state.behind))
        h, dtype = step.end - step.start, state.costate.dtype
        seed = self.discrete.seed(state, step, active, checks=True)
        weights = h.astype(dtype) * jnp.asarray(method.tableau.error_weights, dtype)
        _, error_slopes = self.discrete.of_curve(step, state.s, running.error)
        error_slopes += weights[:, None] * seed.mixed[None]
        in_time = 0 * self.rtol if self.adjoint.follows_time else None
        both = [
            Cotangents(seed.curve[0], seed.curve[1], state.sums, in_time),
            Cotangents(running.error, error_slopes, jax.tree.map(jnp.zeros_like, state.sums)),
        ]
        bars, errors = self.discrete.pull_stages(stretch.window, step, active, both, -1)

        size, top = magnitude(state.costate, bars.y), greatest(jnp.abs(bars.y))
        underflows = (top > 0) & (top < self.norm.least)
        turned = greatest(jnp.abs(bars.slopes - seed.curve[1]))
        is_short = turned <= h.astype(dtype) * greatest(jnp.abs(state.costate) + seed.read)
        updated = _Running(
            errors.y,
            jnp.maximum(running.largest_error, jnp.abs(errors.y)),
            size,
            jnp.maximum(running.peak, size),
            h,
            running.misled | underflows | self._is_too_long(stretch, step, state, seed, bars),
        )
        estimate = estimate._replace(
            error=list(map(jnp.add, estimate.error, self._sizes(errors.sums))),
            peak=list(map(jnp.maximum, estimate.peak, self._sizes(bars.sums))),
            steady=estimate.steady + (active & (running.h <= 3 * h) & (h <= 3 * running.h)),
            has_long_step=estimate.has_long_step | (active & ~is_short),
        )
        state = self.discrete.moved(state, step, active, seed, bars)
        return _Carry(state, select(active, updated, running), estimate)

    def _is_too_long(
        self, stretch: Stretch, step: Step, state: AdjointState, seed: Seed, bars: Cotangents
    ) -> jax.Array:
        """Whether a nonlinear function turns sharply within the step, or the invariant breaks."""
        (y, stages), unit, window = step.curve, self.adjoint.unit, stretch.window
        times = jax.vmap(window.time)(jnp.stack([step.start, state.s]))
        turns = self.discrete.field.primal.turns_sharply(times, jnp.stack([y, state.y]), self.rtol)
        if not self.problem.is_checked:
            return turns
        # In the solver's own time. An event may have cut the step short of its last stage.
        h, method = (step.end - step.start).astype(y.dtype), self.discrete.method
        interpolate = functools.partial(method.interpolate, step.curve, step.start, step.end)
        _, slope = jax.jvp(interpolate, (state.s,), (jnp.ones_like(state.s),))
        rate = (bars.y - seed.curve[0]) / h
        ends = End(state.y, slope, state.costate, rate), End(y, stages[0], bars.y, rate)
        explained = -total(seed.power / unit)
        if bars.time is not None:
            explained += window.sign.astype(y.dtype) * bars.time / unit
        # The slope of an interpolant is less accurate than its values.
        inside = seed.read + select(state.s < step.end, jnp.abs(state.costate), 0)
        slack = inside / unit * self.problem.norm.allowed(jnp.abs(y)) * (10 / h)
        broken, _ = self.continuous.invariant.ratio(ends, h, explained, slack, 0 * h)
        return turns | (broken > _UNSIGNED)

    def _sizes(self, sums: PyTree) -> list[jax.Array]:
        rows = zip(self.groups, map(jnp.abs, jax.tree.leaves(sums)), strict=True)
        return [x if group.entrywise else group.mean(x) for group, x in rows]

    def _judge(self, estimate: _Estimate, running: _Running) -> tuple[jax.Array, ...]:
        """Whether the costate so far is accurate, whether the integral is, and the costate's
        relative error at the end."""
        size, peak = running.size, running.peak
        # An entry that has faded may grow again, and its relative error with it.
        lenient = jnp.minimum(jnp.minimum(peak, greatest(size)), _DIP * size)
        at_end = self._relative(jnp.abs(running.error), select(size < 1e-2 * peak, size, lenient))
        costate = jnp.maximum(at_end, self._relative(running.largest_error, peak))
        pairs = zip(estimate.error, estimate.peak, strict=True)
        each = [greatest(scaled(*x)).astype(costate.dtype) for x in pairs if x[0].size]
        integral = largest([jnp.zeros_like(costate), *each])

        count = jnp.maximum(estimate.steady - 1, 0).astype(costate.dtype)
        is_smooth = self.discrete.field.primal.is_smooth
        base = select(estimate.has_long_step | (not is_smooth), _ALLOWED, _ALLOWED_IF_SHORT)
        trust = select(estimate.has_long_step, jnp.minimum(count / 5, 1), 1)
        allowed = trust * (base + _ALLOWED_EACH_STEP * count) * self.rtol
        allowed /= 1 if is_smooth else _KINKED
        resolved = select(estimate.has_long_step, _UNRESOLVED * jnp.minimum(count, 8), jnp.inf)
        allowed -= estimate.earlier
        of_costate = (costate < allowed) & (costate < resolved) & ~running.misled
        return of_costate, (integral / _UNSIGNED < allowed) & (integral < resolved), at_end

    def _relative(self, error: jax.Array, size: jax.Array) -> jax.Array:
        """In the worst entry of a small leaf of the state, or in the worst larger leaf."""
        return largest(
            greatest(scaled(error[start:stop], size[start:stop]))
            if stop - start <= SMALL_LEAF
            else scaled(greatest(error[start:stop]), greatest(size[start:stop]))
            for start, stop in self.problem.settings.leaves
        )
