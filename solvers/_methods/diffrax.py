"""Any diffrax solver as a method, through its public stepping interface."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._trees import PyTree

from .._problem.method import Method, Rate, Trial


def _newton_norm(scaled: PyTree) -> jax.Array:
    """A correction far below the tolerance counts as none. Near a steady state corrections are
    rounding noise, which does not shrink, and would pass for divergence."""
    size = jnp.max(jnp.stack([jnp.max(jnp.abs(leaf)) for leaf in jax.tree.leaves(scaled)]))
    return jnp.where(size < 1e-3, 0, size)


class Diffrax(Method):
    """diffrax is imported only here, and only once the caller has imported it."""

    solver: Any

    @classmethod
    def checked(cls, solver: Any, adaptive: bool, name: str) -> "Diffrax":
        import diffrax

        if not isinstance(solver, diffrax.AbstractSolver):
            raise TypeError(
                f"{name} is {solver!r}. Pass 'dopri5', 'dop853', 'stiff', or an instance of a "
                "diffrax solver, such as diffrax.Tsit5()."
            )
        kind = type(solver).__name__
        if solver.term_structure not in (diffrax.AbstractTerm, diffrax.ODETerm):
            raise ValueError(
                f"{name}={kind}() needs a field split into several terms, but solve has one. "
                "Use a solver for plain ODEs, such as diffrax.Kvaerno5() or diffrax.Tsit5()."
            )
        if adaptive and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            raise ValueError(
                f"{name}={kind}() has no error estimate. Pass Options(fixed_step=...), or use an "
                "adaptive solver."
            )
        return cls(solver)

    @property
    def implicit(self) -> bool:  # type: ignore[override]
        import diffrax

        return isinstance(self.solver, diffrax.AbstractImplicitSolver)

    def order(self) -> float:
        return self.solver.error_order(_term(lambda s, y: y))

    def cost(self) -> int:
        tableau = getattr(self.solver, "tableau", None)
        return getattr(tableau, "num_stages", 1) * (1 + self.implicit)

    def start(self, rate: Rate, s: jax.Array, y: jax.Array, slope: PyTree = None) -> PyTree:
        return jax.tree.map(jnp.asarray, self.solver.init(_term(rate), s, s + 1, y, None))

    def step(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array, memory: PyTree) -> Trial:
        import diffrax

        def step_to(s: jax.Array) -> Trial:
            y1, error, curve, after, result = self.solver.step(
                _term(rate), s0, s, y, None, memory, False
            )
            return Trial(
                y1.astype(y.dtype),
                jnp.zeros_like(y) if error is None else error.astype(y.dtype),
                curve,
                jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), memory, after),
                jnp.bool_(False),
                jnp.asarray(result == diffrax.RESULTS.successful),
            )

        if not self.implicit:
            return step_to(s1)
        # The interpolant of an implicit solver is of lower order than its steps, and both the
        # saved states and the gradient are read from it. So a half step checks its middle.
        middle = s0 + (s1 - s0) / 2
        both = jax.lax.map(step_to, jnp.stack([s1, middle]))
        whole = jax.tree.map(lambda x: x[0], both)
        gap = self.interpolate(whole.curve, s0, s1, middle) - both.y[1]
        error = jnp.maximum(jnp.abs(whole.error), jnp.abs(gap))
        return whole._replace(error=error, converged=jnp.all(both.converged))

    def curve_of(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array) -> PyTree:
        import diffrax

        memory, solver = self.start(rate, s0, y), getattr(self.solver, "solver", self.solver)
        if jax.tree.leaves(memory) and not isinstance(solver, diffrax.AbstractRungeKutta):
            raise ValueError(
                f"A step of {type(solver).__name__}() depends on the steps before it, so its exact "
                "derivative cannot be taken. Use a Runge-Kutta solver, or to approximate the "
                "gradient pass Options(backward_method='dopri5')."
            )
        return self.solver.step(_term(rate), s0, s1, y, None, memory, False)[2]

    def interpolate(self, curve: PyTree, s0: jax.Array, s1: jax.Array, s: jax.Array) -> jax.Array:
        y = self.solver.interpolation_cls(t0=s0, t1=s1, **curve).evaluate(s)
        return y.astype(jax.tree.leaves(curve)[0].dtype)

    def curve_like(self, s: jax.Array, y: jax.Array) -> PyTree:
        def curve(s: jax.Array, y: jax.Array) -> PyTree:
            stand_in, method = lambda s, y: y, self.for_step(s, 1e-3, jnp.ones_like(y))
            return method.step(stand_in, s, s, y, self.start(stand_in, s, y)).curve

        return jax.eval_shape(curve, s, y)

    def for_step(self, h: jax.Array, rtol: ArrayLike, allowed: jax.Array) -> "Diffrax":
        """With the placeholders in its root finder filled as `diffeqsolve` would."""
        import diffrax

        if not self.implicit:
            return self
        if isinstance(self.solver, diffrax.AbstractRungeKutta):
            # Its unknowns are derivatives, which reach the state multiplied by the step.
            allowed = allowed / jnp.where(h == 0, 1, jnp.abs(h)).astype(allowed.dtype)

        def filled(finder: Any) -> PyTree:
            for name, value in ("rtol", rtol), ("atol", allowed), ("norm", _newton_norm):
                given = getattr(finder, name)
                if not (eqx.is_array_like(given) or callable(given)):
                    finder = eqx.tree_at(operator.attrgetter(name), finder, value)
            return finder

        def is_finder(node: object) -> bool:
            return all(hasattr(node, name) for name in ("rtol", "atol", "norm"))

        return jax.tree.map(lambda x: filled(x) if is_finder(x) else x, self, is_leaf=is_finder)


def _term(rate: Rate) -> PyTree:
    import diffrax

    return diffrax.ODETerm(lambda s, y, _: rate(jnp.asarray(s), y))
