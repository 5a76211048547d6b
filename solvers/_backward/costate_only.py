"""Steps of the costate alone, by any method. The state is read from the forward solution, and the
integral from the costate's interpolant, so neither joins an implicit system."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import loop, repeat, select, write
from adjoint._trees import PyTree

from .._lax.reductions import greatest
from .._methods import control
from .._methods.stepping import Point
from .._problem.method import Rate
from .._problem.norm import scaled
from .continuous import BackwardStep, Carried, Continuous
from .integral import Stages, Sums
from .invariant import End
from .sources import Taped
from .state import AdjointState, Stretch, latest_save, undo_constraints


class CostateOnly(Continuous):
    source: Taped

    def evaluations(self, state: AdjointState) -> jax.Array:
        return (self.explicit.slopes + self.rules.method.cost()) * state.progress.attempts

    def rate(self, state: AdjointState, stretch: Stretch) -> Rate:
        """The costate's derivative with respect to `-s`, along the forward solution."""
        rate = stretch.window.rate(self.problem.system.field)

        def costate_rate(minus_s: jax.Array, costate: jax.Array) -> jax.Array:
            y = self.source.state_at(stretch.steps, state.behind, -minus_s)
            return jax.vjp(lambda y: rate(-minus_s, y), y)[1](costate)[0]

        return costate_rate

    def slack(self, ends: tuple[End, End], trial: BackwardStep, explained: jax.Array) -> PyTree:
        """The state and the costate are interpolated, and a stiff field magnifies their errors. A
        costate that is too small to follow is not checked."""
        h = trial.stages.h.astype(trial.y.dtype)
        defect = jnp.max(jnp.abs(h * trial.slopes[:, 0] - (ends[1].y - ends[0].y)[None]), axis=0)
        is_negligible = greatest(jnp.abs(trial.costate)) < self.norm.least
        more = select(is_negligible, jnp.inf, jnp.abs(explained) / 30)
        return 3 * self.invariant.rate(ends) * defect, more

    def is_blurred(
        self, state: AdjointState, stretch: Stretch, trial: BackwardStep, end: End
    ) -> jax.Array | bool:
        """A stiff field magnifies rounding too, but its forward steps stay long."""
        if not self.problem.is_checked:
            return False
        step = stretch.steps.at(stretch.steps.held(state.behind))
        is_short = step.end - step.start < 1e3 * control.shortest_step(step.end)
        return is_short & super().is_blurred(state, stretch, trial, end)

    def steps_while(self, going: Callable, state: AdjointState, stretch: Stretch) -> AdjointState:
        """A method's memory holds the costate's derivative, which is stale after each save."""
        method, steps_while = self.rules.method.for_costate(), super().steps_while

        def between_saves(state: AdjointState, active: jax.Array) -> AdjointState:
            t, cells = stretch.window.time(state.s), stretch.window.cells
            state = undo_constraints(self.adjoint, state, t, cells, active)
            memory = method.start(self.rate(state, stretch), -state.s, state.costate)
            start = state._replace(sums=state.sums._replace(memory=memory))
            end = steps_while(lambda x: going(x) & (x.unseen == state.unseen), start, stretch)
            return end._replace(sums=end.sums._replace(memory=None))

        return loop(going, between_saves, state)

    def trial(
        self, state: AdjointState, stretch: Stretch, s: jax.Array, h: jax.Array
    ) -> BackwardStep:
        method, rate = self.rules.method.for_costate(), self.rate(state, stretch)
        allowed = self.norm.allowed(jnp.abs(state.costate))
        # Its time is that elapsed in the step, which is finer than `s`.
        zero, window = jnp.zeros_like(h), stretch.window
        method = method.for_step(h, self.rules.rtol, allowed)
        given = zero, h, state.costate, state.sums.memory
        step = method.step(lambda elapsed, costate: rate(elapsed - state.s, costate), *given)

        def stage_at(j: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            elapsed = self.explicit.stage_time(j, zero, h)
            y = self.source.state_at(stretch.steps, state.behind, state.s - elapsed)
            costate = method.interpolate(step.curve, zero, h, elapsed)
            return window.time(state.s - elapsed), y, costate

        stages = Stages(stage_at, window.cells, window.sign * h)

        def stage(j: jax.Array, carry: tuple[jax.Array, Sums]) -> tuple[jax.Array, Sums]:
            sums, f, costate_rate = self.quadrature.stage(carry[1], j, stages)
            return write(carry[0], j, jnp.stack([-f, costate_rate])), sums

        count = self.explicit.slopes
        blank = jnp.zeros((count, 2, *state.y.shape), state.y.dtype), self.quadrature.blank_sums()
        slopes, sums = repeat(0, count, stage, blank, state.y)
        of_costate = step.y, step.error, sums, stages, slopes, step.memory, step.converged
        y = (
            stage_at(jnp.int32(self.explicit.tableau.last))[1]
            if self.problem.is_checked
            else state.y
        )
        return BackwardStep(y, jnp.zeros_like(y), *of_costate)


class ImplicitCostate(CostateOnly):
    """Late in a solve, a save can set off a decay that is faster than `s` can resolve. An implicit
    method then takes steps that leave `s` where it is."""

    resolution = 1e-12

    def first_sums(self, point: Point, costate: jax.Array) -> Carried:
        sums = super().first_sums(point, costate)
        return sums._replace(decay=control.Decay.begin(sums.h), lag=jnp.zeros_like(sums.h))

    def step_end(
        self, state: AdjointState, stretch: Stretch, wanted: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        shortest = control.shortest_step(state.s)
        s, h = super().step_end(state, stretch, jnp.maximum(wanted, shortest))
        s = select(state.sums.lag + wanted < shortest, state.s, s)
        return s, select(wanted < shortest, wanted, h)

    def growth(
        self, state: AdjointState, stretch: Stretch, s: jax.Array, x: jax.Array
    ) -> jax.Array:
        """Its long steps damp what should grow, so the rate of growth is summed apart."""
        rate = jnp.sum(x * self.rate(state, stretch)(-s, x))
        return scaled(rate, jnp.sum(x**2)) * (state.s - s).astype(rate.dtype)

    def with_trend(
        self, state: AdjointState, step: PyTree, error: jax.Array, accepted: jax.Array
    ) -> AdjointState:
        own, at_save = state.sums, latest_save(self.adjoint, state.unseen) >= state.s
        h, decay = own.decay.followed(self.rules, step[0], error, own.h, at_save)
        lag = select(at_save, 0, own.lag + (step[0] - step[1]))
        return state._replace(sums=select(accepted, own._replace(h=h, decay=decay, lag=lag), own))
