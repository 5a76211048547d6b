"""The continuous adjoint: the costate and the parameter integral, solved in backward time with
steps of their own, under error control."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._tracing.barrier import barrier, decided_once
from adjoint._tracing.loops import batched_together, loop, repeat_or_unroll, select, when, write
from adjoint._trees import PyTree

from .._lax.reductions import largest, total
from .._lax.tuning import tuning
from .._methods import control
from .._methods.explicit import Explicit, combine, local_error
from .._methods.stepping import Point, judge, may_step
from .._problem.clock import Window
from .._problem.norm import magnitude, scaled
from .._problem.status import Status
from .integral import Integral, Quadrature, Stages, Sums
from .invariant import End, Invariant
from .state import AdjointState, Stretch, latest_save, note_progress
from .stepper import Stepper


class Carried(NamedTuple):
    """The `AdjointState.sums` of the continuous adjoint."""

    h: jax.Array
    peak: jax.Array
    regrowth: jax.Array
    """Negative, unless the costate has shrunk too far to be followed. Then, how many e-folds an
    implicit method has stepped over since."""
    integral: Integral
    typical: jax.Array
    """The mean length of the forward steps."""
    undefined: jax.Array
    """Whether a step to the floor has given NaN, as it may where a domain ends."""
    jumps: jax.Array
    """Whether the last step that was rejected broke the invariant."""
    mismatch: jax.Array | None
    """The invariant's residual per unit time in the last step, if a rule of the field may be meant
    to differ from its derivative. That residual shrinks with the step, and a jump's does not."""
    memory: PyTree = None
    decay: PyTree = None
    lag: PyTree = None
    """The time of the steps that were too short to move `s`."""


class BackwardStep(NamedTuple):
    """A step that has yet to be accepted."""

    y: jax.Array
    y_error: jax.Array
    costate: jax.Array
    costate_error: jax.Array
    sums: Sums
    stages: Stages
    slopes: jax.Array
    """At each stage, minus the field and the costate's product with its Jacobian."""
    memory: PyTree = None
    converged: ArrayLike = True
    multipliers: PyTree = None


class Continuous(Stepper):
    resolution = 1.0
    """The shortest step, in units of the resolution of `s`."""

    @abc.abstractmethod
    def trial(
        self, state: AdjointState, stretch: Stretch, s: jax.Array, h: jax.Array
    ) -> BackwardStep:
        """A step of size `h`, back to `s`."""

    @functools.cached_property
    def explicit(self) -> Explicit:
        """The method whose stages the integral is summed over."""
        method = self.rules.method
        return Explicit(method.tableau.for_stepping) if isinstance(method, Explicit) else Explicit()

    def __init__(self, *parts: PyTree) -> None:
        super().__init__(*parts)
        self.quadrature = Quadrature(self.adjoint, self.explicit.tableau)
        self.invariant = Invariant(self.adjoint)

    def evaluations(self, state: AdjointState) -> jax.Array:
        return self.explicit.slopes * state.progress.attempts

    def first_sums(self, point: Point, costate: jax.Array) -> Carried:
        h = control.bounded_step(self.problem.forward, point.h, point.s)
        peak, zero, no = self.norm.peak(costate), jnp.zeros_like(self.norm.least), jnp.bool_(False)
        steps = jnp.maximum(point.progress.steps, 1).astype(h.dtype)
        typical = ((point.s - self.adjoint.clock.start) / steps).astype(zero.dtype)
        mismatch = zero if self.problem.system.field.primal.structure.may_differ else None
        checks = batched_together((typical, no, no, mismatch))
        return Carried(h, peak, zero - 1, self.quadrature.begin(), *checks)

    def gradients(self, sums: Carried) -> tuple[PyTree, PyTree]:
        return self.quadrature.gradients(sums.integral)

    def take_offsets(self, sums: Carried) -> tuple[Carried, PyTree]:
        integral, offsets = self.quadrature.take_offsets(sums.integral)
        return sums._replace(integral=integral), offsets

    def step_back(self, state: AdjointState, stretch: Stretch) -> AdjointState:
        def unfinished(state: AdjointState) -> jax.Array:
            passed = jnp.maximum(len(self.adjoint.clock.saves) - state.unseen - 1, 0)
            return (state.s > stretch.floor) & may_step(self.rules, state.progress, passed)

        state = self.steps_while(unfinished, state, stretch)
        # A state that is too coarse for the steps that close in on a jump never gets to it.
        stalled = state.sums.jumps & (state.sums.h < 1e-7 * self.adjoint.clock.span)
        state = state.failing((state.s > stretch.floor) & stalled, Status.HIDDEN_JUMP)
        return state.failing(state.s > stretch.floor, Status.MAX_STEPS)

    def steps_while(self, going: Callable, state: AdjointState, stretch: Stretch) -> AdjointState:
        return loop(going, lambda state, active: self._step(state, stretch, active), state)

    def _step(self, state: AdjointState, stretch: Stretch, active: jax.Array) -> AdjointState:
        rules, own, resolved = self.rules, state.sums, state.s * self.resolution
        wanted = control.bounded_step(rules, own.h, resolved)
        s, h = self.step_end(state, stretch, wanted)
        trial = self._with_secant(state, self.trial(state, stretch, s, h), stretch.window, s)

        peak = jnp.maximum(own.peak, self.norm.peak(trial.costate))
        ends = self._ends(state, trial)
        broken, mismatch = self._invariant_error(state, trial, ends)
        judge_reset = functools.partial(self._judge_reset, own, stretch.window, s, h, ends[1])
        arrival = self.source.arrive(state, state._replace(s=s, y=trial.y), stretch, judge_reset)
        error = largest([self._error(state, trial, peak), broken, *arrival.errors])
        error = barrier(self.problem.agreed_error(error))
        cornered = control.is_cornered(wanted, select(broken > 1, state.s, resolved), broken > 1)
        progress, accepted = judge(
            rules, state.progress, active, error, cornered, Status.DERIVATIVE_NOT_FINITE, broken > 1
        )

        costate, regrowth, regrown = self.norm.kept_in_range(
            state.costate, trial.costate, own.regrowth, lambda x: self.growth(state, stretch, s, x)
        )
        sums = own._replace(peak=peak, regrowth=regrowth, mismatch=mismatch, memory=trial.memory)
        moved = select(accepted, arrival.state._replace(costate=costate, sums=sums), state)
        next_h = control.next_step(rules, wanted, jnp.minimum(h, wanted), error)
        sums = moved.sums._replace(
            h=select(active, next_h, own.h),
            integral=self.quadrature.advance(own.integral, accepted, trial.sums, trial.stages),
            undefined=select(active & (s <= stretch.floor), jnp.isnan(error), own.undefined),
            jumps=select(active & ~accepted, broken > 1, own.jumps),
        )
        progress = progress.failing(
            (accepted & regrown, Status.COSTATE_UNDERFLOW),
            (
                accepted & (arrival.is_lost | self.is_blurred(state, stretch, trial, ends[1])),
                Status.HIDDEN_JUMP,
            ),
        )
        moved = moved._replace(progress=progress, sums=sums)
        moved = self.with_trend(moved, (h, state.s - s), error, accepted)
        note_progress(self.adjoint, state.s, moved.s)
        return self.source.after_step(state, moved)

    def _with_secant(
        self, state: AdjointState, trial: BackwardStep, window: Window, s: jax.Array
    ) -> BackwardStep:
        """In place of a derivative in time that the field lacks. Its error shrinks with the step,
        so `Carried.mismatch` allows for it."""
        field = self.problem.system.field
        if not (self.problem.is_checked and field.primal.structure.lacks_time_derivative):
            return trial
        y, costate = (state.y + trial.y) / 2, (state.costate + trial.costate) / 2
        later, earlier = (field(window.time(at), y, window.cells) for at in (state.s, s))
        h = trial.stages.h.astype(y.dtype)
        in_time = total(costate * (later - earlier)) / select(h == 0, 1, h)
        return trial._replace(sums=trial.sums._replace(in_time=in_time))

    def _ends(self, state: AdjointState, trial: BackwardStep) -> tuple[End, End]:
        first, last = trial.slopes[0], trial.slopes[self.explicit.tableau.last]
        start = End(state.y, -first[0], state.costate, first[1])
        return start, End(trial.y, -last[0], trial.costate, last[1])

    def _in_time(self, state: AdjointState, trial: BackwardStep) -> tuple[jax.Array, jax.Array]:
        """λ·∂f/∂t in the invariant's units, and the rounding error of the time."""
        unit, mean = self.adjoint.unit, trial.sums.in_time
        rounding = (self.adjoint.clock.rounding(state.s) / 8).astype(unit.dtype)
        if mean is None:
            return 0 * unit, rounding
        return self.problem.agreed(mean, jax.lax.psum) / unit, rounding

    def _invariant_error(
        self, state: AdjointState, trial: BackwardStep, ends: tuple[End, End]
    ) -> tuple[jax.Array, jax.Array | None]:
        """And the new `Carried.mismatch`."""
        unit, mismatch = self.adjoint.unit, state.sums.mismatch
        if not self.problem.is_checked:
            return jnp.zeros_like(unit), mismatch
        h, (in_time, rounding) = trial.stages.h.astype(unit.dtype), self._in_time(state, trial)
        # A state that is read from the tape is read at a rounded time.
        rate = magnitude(ends[0].costate_rate, ends[1].costate_rate)
        blur = 10 * jnp.abs(trial.costate_error) + 8 * rounding * rate
        more = 8 * rounding * jnp.abs(in_time)
        if mismatch is not None:
            more += 3 * select(jnp.abs(h) > 240 * rounding, jnp.abs(h), 0) * mismatch
        each, whole = self.slack(ends, trial, h * in_time)
        slacks = each + blur / unit * jnp.abs(ends[0].f), whole + more
        ratio, residual = self.invariant.ratio(ends, h, h * in_time, *slacks)
        return ratio, None if mismatch is None else scaled(residual, jnp.abs(h))

    def _judge_reset(
        self, own: Carried, window: Window, s: jax.Array, h: jax.Array, end: End, *taped: jax.Array
    ) -> tuple[jax.Array | bool, jax.Array | bool]:
        if not self.problem.is_checked:
            return False, False
        (y, drift), is_short = taped, 8 * h.astype(own.typical.dtype) < own.typical

        def verdict(_: PyTree = None) -> tuple[jax.Array, jax.Array]:
            f = barrier(self.problem.system.field(window.time(s), y, window.cells))
            return self.invariant.judge_reset(end, y, f, drift, is_short)

        if self.problem.may_have_layer:
            return verdict()
        return when(is_short, verdict, (jnp.bool_(False), jnp.bool_(False)))

    def slack(self, ends: tuple[End, End], trial: BackwardStep, explained: jax.Array) -> PyTree:
        """What this kind of step adds to the slacks of `Invariant.ratio`."""
        return 0, 0

    def is_blurred(
        self, state: AdjointState, stretch: Stretch, trial: BackwardStep, end: End
    ) -> jax.Array | bool:
        """Whether the step lies in a layer that rounding has left no shape."""
        problem, (in_time, rounding) = self.problem, self._in_time(state, trial)
        structure = problem.system.field.primal.structure
        if problem.is_checked:
            # A secant across a jump in time is steep, and harmless.
            in_time *= not structure.lacks_time_derivative
            return self.invariant.is_blurred(end, rounding * jnp.abs(in_time), state.sums.typical)
        # Only an argument that rounding has torn makes a pulse take steps so short.
        is_short = (jnp.abs(trial.stages.h) < 8 * rounding) & (state.sums.h < 200 * rounding)
        return problem.settings.is_linear and structure.may_have_pulse and is_short

    def step_end(
        self, state: AdjointState, stretch: Stretch, wanted: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """And the step's size. The way to the next save or boundary is cut into equal steps."""
        target = jnp.maximum(stretch.floor, latest_save(self.adjoint, state.unseen))
        # Where the floor itself is out of the field's domain, the steps only close in on it.
        closes_in = state.sums.undefined & ~self.is_negligible(state.s, stretch.floor)
        target = jnp.maximum(target, stretch.floor + closes_in * (state.s - stretch.floor) / 16)
        count = jnp.ceil((state.s - target) / wanted - 1e-6)
        h = jnp.maximum((state.s - target) / count, control.shortest_step(state.s))
        s = select(count > 1, jnp.maximum(state.s - h, target), target)
        s = decided_once(jnp.minimum(self.source.within_reach(state, stretch, s), state.s))
        return s, state.s - s

    def is_negligible(self, s: jax.Array, floor: jax.Array) -> jax.Array:
        scale = jnp.maximum(self.adjoint.clock.span, jnp.abs(self.adjoint.clock.whole.origin + s))
        return s - floor <= 16 * float(jnp.finfo(s.dtype).eps) * scale

    def _error(self, state: AdjointState, trial: BackwardStep, peak: jax.Array) -> jax.Array:
        h = trial.stages.h
        worth = self.norm.worth(peak)
        of_integral, desired = self.quadrature.errors(state.sums.integral, trial.sums, h, worth)
        # An integral that leaves zero at a kink has the same relative error in any step.
        room = jnp.abs(h) / control.shortest_step(state.s)
        of_integral, desired = select(room > 16, of_integral, 0), select(room > 128, desired, 0)
        required = [of_integral, *self.source.local_error(state.y, trial.y, trial.y_error)]
        costates = trial.costate_error, state.costate, trial.costate
        error = self.norm.ratio(costates, peak, (largest(required), desired), jnp.abs(h))
        return select(trial.converged, error, jnp.inf if self.rules.fixed_step is None else jnp.nan)

    def growth(self, state: AdjointState, stretch: Stretch, s: jax.Array, x: jax.Array) -> PyTree:
        """How many e-folds a costate along `x` should have grown by, unseen, in the step to `s`."""
        return 0

    def with_trend(
        self, state: AdjointState, step: PyTree, error: jax.Array, accepted: jax.Array
    ) -> AdjointState:
        """With the next step's size changed for what the steps before this one showed. `step` is
        this one's size, and how far it moved `s`."""
        return state


class Augmented(Continuous):
    """One Runge-Kutta step of the augmented equation in docs/theory.md. In backward time,

        y' = -f,        λ' = (∂f/∂y)ᵀ λ,        θ̄' = (∂f/∂θ)ᵀ λ.

    One vector-Jacobian product of the field gives all three at each stage.
    """

    def trial(
        self, state: AdjointState, stretch: Stretch, s: jax.Array, h: jax.Array
    ) -> BackwardStep:
        start, window, method = jnp.stack([state.y, state.costate]), stretch.window, self.explicit
        h = (window.sign * h).astype(start.dtype)
        # The last sliver before an undefined floor is an Euler step, which never looks at its end.
        is_sliver = state.sums.undefined & self.is_negligible(state.s, stretch.floor)
        far, reach = select(is_sliver, (state.s, 0), (s, h))

        def stage_at(j: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            y, costate = method.stage_state(j, start, reach, slopes)
            return window.time(method.stage_time(j, state.s, far)), y, costate

        def stages(slopes: jax.Array) -> Stages:
            return Stages(lambda j: stage_at(j, slopes), window.cells, window.sign * (state.s - s))

        def stage(j: jax.Array, carry: tuple[jax.Array, Sums]) -> tuple[jax.Array, Sums]:
            slopes, sums = carry
            sums, f, costate_rate = self.quadrature.stage(sums, j, stages(slopes))
            return write(slopes, j, jnp.stack([-f, costate_rate])), sums

        blank = jnp.zeros((method.slopes, *start.shape), start.dtype), self.quadrature.blank_sums()
        rounds, longest = range(method.slopes), tuning().unrolled_stage
        slopes, sums = repeat_or_unroll(rounds, stage, blank, start, longest)
        y, costate = barrier(start + h * combine(method.tableau.weights, slopes))
        estimates = [combine(weights, slopes) for weights in method.tableau.estimates]
        y_error, costate_error = barrier(h * select(is_sliver, slopes[0], local_error(estimates)))
        return BackwardStep(y, y_error, costate, costate_error, sums, stages(slopes), slopes)
