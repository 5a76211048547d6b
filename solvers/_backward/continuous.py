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
from adjoint._tracing.loops import loop, repeat_or_unroll, select, write
from adjoint._trees import PyTree

from .._lax.reductions import largest
from .._lax.tuning import tuning
from .._methods import control
from .._methods.explicit import Explicit, combine, local_error
from .._methods.stepping import Point, judge, may_step
from .._problem.status import Status
from .integral import Integral, Quadrature, Stages, Sums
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
    memory: PyTree = None
    decay: PyTree = None


class BackwardStep(NamedTuple):
    """A step that has yet to be accepted."""

    y: jax.Array
    y_error: jax.Array
    costate: jax.Array
    costate_error: jax.Array
    sums: Sums
    stages: Stages
    memory: PyTree = None
    converged: ArrayLike = True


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

    def evaluations(self, state: AdjointState) -> jax.Array:
        return self.explicit.slopes * state.progress.attempts

    def first_sums(self, point: Point, costate: jax.Array) -> Carried:
        h = control.bounded_step(self.problem.forward, point.h, point.s)
        peak = self.norm.peak(costate)
        return Carried(h, peak, jnp.full_like(self.norm.least, -1), self.quadrature.begin())

    def gradients(self, sums: Carried) -> tuple[PyTree, PyTree]:
        return self.quadrature.gradients(sums.integral)

    def take_offsets(self, sums: Carried) -> tuple[Carried, PyTree]:
        integral, offsets = self.quadrature.take_offsets(sums.integral)
        return sums._replace(integral=integral), offsets

    def step_back(self, state: AdjointState, stretch: Stretch) -> AdjointState:
        def unfinished(state: AdjointState) -> jax.Array:
            return (state.s > stretch.floor) & may_step(self.rules, state.progress)

        state = self.steps_while(unfinished, state, stretch)
        return state.failing(state.s > stretch.floor, Status.MAX_STEPS)

    def steps_while(self, going: Callable, state: AdjointState, stretch: Stretch) -> AdjointState:
        return loop(going, lambda state, active: self._step(state, stretch, active), state)

    def _step(self, state: AdjointState, stretch: Stretch, active: jax.Array) -> AdjointState:
        rules, own, resolved = self.rules, state.sums, state.s * self.resolution
        wanted = control.bounded_step(rules, own.h, resolved)
        s, h = self.step_end(state, stretch, wanted)
        trial = self.trial(state, stretch, s, h)

        peak = jnp.maximum(own.peak, self.norm.peak(trial.costate))
        moved, drift = self.source.arrive(state, state._replace(s=s, y=trial.y), stretch)
        error = largest([self._error(state, trial, peak), *drift])
        error = barrier(self.problem.agreed_error(error))
        cornered = wanted <= control.shortest_step(resolved)
        progress, accepted = judge(
            rules, state.progress, active, error, cornered, Status.DERIVATIVE_NOT_FINITE
        )

        costate, regrowth, regrown = self.norm.kept_in_range(
            state.costate, trial.costate, own.regrowth, lambda x: self.growth(state, stretch, s, x)
        )
        sums = own._replace(peak=peak, regrowth=regrowth, memory=trial.memory)
        moved = select(accepted, moved._replace(costate=costate, sums=sums), state)
        integral = self.quadrature.advance(own.integral, accepted, trial.sums, trial.stages)
        next_h = control.next_step(rules, wanted, jnp.minimum(h, wanted), error)
        sums = moved.sums._replace(h=select(active, next_h, own.h), integral=integral)
        moved = self.with_trend(moved._replace(progress=progress, sums=sums), h, error, accepted)
        note_progress(self.adjoint, state.s, moved.s)
        moved = moved.failing(accepted & regrown, Status.COSTATE_UNDERFLOW)
        return self.source.after_step(moved, accepted)

    def step_end(
        self, state: AdjointState, stretch: Stretch, wanted: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """And the step's size. The way to the next save or boundary is cut into equal steps."""
        target = jnp.maximum(stretch.floor, latest_save(self.adjoint, state.unseen))
        count = jnp.ceil((state.s - target) / wanted - 1e-6)
        h = jnp.maximum((state.s - target) / count, control.shortest_step(state.s))
        s = select(count > 1, jnp.maximum(state.s - h, target), target)
        s = decided_once(jnp.minimum(self.source.within_reach(state, stretch, s), state.s))
        return s, state.s - s

    def _error(self, state: AdjointState, trial: BackwardStep, peak: jax.Array) -> jax.Array:
        h = trial.stages.h
        of_integral, desired = self.quadrature.errors(state.sums.integral, trial.sums, h)
        required = [of_integral, *self.source.local_error(state.y, trial.y, trial.y_error)]
        costates = trial.costate_error, state.costate, trial.costate
        error = self.norm.ratio(costates, peak, (largest(required), desired), jnp.abs(h))
        return select(trial.converged, error, jnp.inf if self.rules.fixed_step is None else jnp.nan)

    def growth(self, state: AdjointState, stretch: Stretch, s: jax.Array, x: jax.Array) -> PyTree:
        """How many e-folds a costate along `x` should have grown by, unseen, in the step to `s`."""
        return 0

    def with_trend(
        self, state: AdjointState, h: jax.Array, error: jax.Array, accepted: jax.Array
    ) -> AdjointState:
        """With the next step's size changed for what the steps before this one showed."""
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

        def stage_at(j: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            y, costate = method.stage_state(j, start, h, slopes)
            return window.time(method.stage_time(j, state.s, s)), y, costate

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
        y_error, costate_error = barrier(h * local_error(estimates))
        return BackwardStep(y, y_error, costate, costate_error, sums, stages(slopes))
