"""The costate of a DAE, which is a DAE too. With x' = f and 0 = g, in backward time,

    λ' = (∂f/∂x)ᵀ λ + (∂g/∂x)ᵀ μ,        0 = (∂f/∂z)ᵀ λ + (∂g/∂z)ᵀ μ.

The multipliers μ jump wherever λ or the Jacobian does. So the state between steps holds λ alone,
and each step begins by solving for them.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select, when

from .._algebra.constraints import Constraints
from .._algebra.jacobian import Jacobian
from .._lax.reductions import greatest
from .._methods import control
from .._problem.norm import magnitude, scaled
from .continuous import BackwardStep
from .costate_only import ImplicitCostate
from .invariant import End
from .state import AdjointState, Stretch


class _Multipliers(NamedTuple):
    before: jax.Array
    after: jax.Array
    error: jax.Array
    slack: jax.Array
    """How much each constraint changes as the state does by its tolerance."""


class ConstrainedCostate(ImplicitCostate):
    @property
    def constraints(self) -> Constraints:
        return cast(Constraints, self.problem.constraints)

    def _solved(
        self, stretch: Stretch, s: jax.Array, y: jax.Array, costate: jax.Array
    ) -> tuple[jax.Array, Jacobian]:
        constraints, rate = self.constraints, stretch.window.rate(self.problem.system.field)
        jacobian, factored = constraints.linearised(rate, s, y)
        (pulled,) = jax.vjp(lambda y: rate(s, y), y)[1](constraints.of_differential(costate))
        found = factored.solve_transposed(constraints.of_algebraic(pulled))
        return constraints.of_algebraic(found), jacobian

    def trial(
        self, state: AdjointState, stretch: Stretch, s: jax.Array, h: jax.Array
    ) -> BackwardStep:
        before, jacobian = self._solved(stretch, state.s, state.y, state.costate)
        trial = super().trial(state._replace(costate=state.costate + before), stretch, s, h)
        ends = trial.costate, trial.costate_error
        after, of_after = map(self.constraints.of_algebraic, ends)
        multipliers = _Multipliers(before, after, of_after, jacobian.row_sizes(self.norm.units))
        costate, error = map(self.constraints.of_differential, ends)
        return trial._replace(costate=costate, costate_error=error, multipliers=multipliers)

    def _ends(self, state: AdjointState, trial: BackwardStep) -> tuple[End, End]:
        """Each constraint is scaled to the units of a slope, as the invariant's slacks assume."""
        own, span = trial.multipliers, self.invariant.span
        scale = jnp.where(self.constraints.algebraic, scaled(own.slack * span, self.norm.units), 1)
        start, end = (
            x._replace(f=x.f / scale, costate=x.costate + multipliers * scale)
            for x, multipliers in zip(super()._ends(state, trial), own[:2], strict=True)
        )
        return start, end

    def _error(self, state: AdjointState, trial: BackwardStep, peak: jax.Array) -> jax.Array:
        """The multipliers act only through integrals, so a short step may pass over their jump."""
        own, rules, h = trial.multipliers, self.rules, jnp.abs(trial.stages.h)
        worth = greatest(peak * self.norm.units)
        negligible = rules.atol * scaled(worth, own.slack * h.astype(worth.dtype))
        error = greatest(scaled(own.error, rules.rtol * magnitude(*own[:2]) + negligible))
        error = select(h > 16 * control.shortest_step(state.s), error, 0)
        return jnp.maximum(super()._error(state, trial, peak), error)

    def growth(
        self, state: AdjointState, stretch: Stretch, s: jax.Array, x: jax.Array
    ) -> jax.Array:
        def grown(_: jax.Array) -> jax.Array:
            y = self.source.state_at(stretch.steps, state.behind, s)
            rate = self.rate(state, stretch)(-s, x + self._solved(stretch, s, y, x)[0])
            return scaled(jnp.sum(x * rate), jnp.sum(x**2)) * (state.s - s).astype(x.dtype)

        return when(state.sums.regrowth >= 0, grown, jnp.zeros_like(state.sums.regrowth))
