"""An explicit Runge-Kutta step from a tableau. The stages are a loop, so that the field is traced
and compiled once."""

import abc
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import read, repeat_or_unroll, select, write
from adjoint._trees import PyTree

from .._lax.reductions import in_pairs, total
from .._lax.tuning import tuning
from .._problem.method import Method, Rate, Trial
from .tableaux import DOPRI5, Tableau

Coefficients = Sequence[float] | np.ndarray


def combine(weights: Coefficients | jax.Array, stages: jax.Array) -> jax.Array:
    """A weighted sum of stages. It is written out, so that it fuses, unless they are large."""
    if stages.size > len(stages) * tuning().fused_stages:
        rows = stages.reshape(len(stages), -1)
        return jnp.dot(_as(weights, stages), rows, precision="highest").reshape(stages.shape[1:])
    column = jax.lax.broadcast_in_dim(_as(weights, stages), stages.shape, (0,))
    terms = jax.lax.split(column * stages, [1] * len(stages))
    return jax.lax.squeeze(in_pairs(jax.lax.add, terms), (0,))


def row(table: Coefficients, j: jax.Array | int, like: jax.Array) -> jax.Array:
    return read(_as(table, like), j)


def _as(table: Coefficients | jax.Array, like: jax.Array) -> jax.Array:
    return jnp.asarray(table if isinstance(table, jax.Array) else np.array(table), like.dtype)


def fraction(s0: jax.Array, s1: jax.Array, s: jax.Array) -> jax.Array:
    return barrier((s - s0) / select(s1 == s0, 1, s1 - s0))


def local_error(estimates: Sequence[jax.Array]) -> jax.Array:
    """From a tableau's one or two estimates of it."""
    if len(estimates) == 1:
        return estimates[0]
    fine, coarse = estimates
    ratio = jnp.abs(coarse) / jnp.maximum(10 * jnp.abs(fine), jnp.finfo(fine.dtype).tiny)
    return fine * jax.lax.rsqrt(1 + ratio**2)


class Polynomial(Method):
    """A method whose curve is the state at the start of the step, and some slopes. The state within
    the step is linear in those, which the discrete adjoint needs."""

    @property
    @abc.abstractmethod
    def slopes(self) -> int: ...

    @abc.abstractmethod
    def interpolation_weights(self, theta: jax.Array) -> jax.Array: ...

    def interpolate(self, curve: PyTree, s0: jax.Array, s1: jax.Array, s: jax.Array) -> jax.Array:
        y, slopes = curve
        weights = self.interpolation_weights(fraction(s0, s1, s).astype(y.dtype))
        return y + (s1 - s0).astype(y.dtype) * combine(weights, slopes)

    def curve_like(self, s: jax.Array, y: jax.Array) -> PyTree:
        return y, jax.ShapeDtypeStruct((self.slopes, *y.shape), y.dtype)


class Explicit(Polynomial):
    """Its slopes are its stages. Its memory is the first of them: the last of the step before."""

    tableau: Tableau = eqx.field(default=DOPRI5, static=True)

    @property
    def slopes(self) -> int:
        return self.tableau.stages

    @property
    def estimates_error(self) -> bool:
        return any(self.tableau.error_weights)

    def order(self) -> int:
        return self.tableau.order

    def cost(self) -> int:
        return self.tableau.stages - 1

    def start(self, rate: Rate, s: jax.Array, y: jax.Array, slope: PyTree = None) -> jax.Array:
        return rate(s, y) if slope is None else slope

    def stage_time(self, j: jax.Array, s0: jax.Array, s1: jax.Array) -> jax.Array:
        return s0 + row(self.tableau.nodes, j, s0) * (s1 - s0)

    def stage_state(self, j: jax.Array, y: jax.Array, h: jax.Array, stages: jax.Array) -> jax.Array:
        return barrier(y + h.astype(y.dtype) * combine(row(self.tableau.coupling, j, y), stages))

    def step(self, rate: Rate, s0: jax.Array, s1: jax.Array, y: jax.Array, memory: PyTree) -> Trial:
        def stage(j: jax.Array, stages: jax.Array) -> jax.Array:
            slope = rate(self.stage_time(j, s0, s1), self.stage_state(j, y, s1 - s0, stages))
            return write(stages, j, slope)

        tableau = self.tableau
        first = jnp.pad(memory[None], [(0, tableau.stages - 1), (0, 0)])
        stages = repeat_or_unroll(range(1, self.slopes), stage, first, y, tuning().unrolled_stage)
        h = (s1 - s0).astype(y.dtype)
        y1 = barrier(y + h * combine(tableau.weights, stages))
        error = h * local_error([combine(weights, stages) for weights in tableau.estimates])
        return Trial(
            y1, error, (y, stages), stages[tableau.last], self._is_stiff(stages), jnp.bool_(True)
        )

    def _is_stiff(self, stages: jax.Array) -> jax.Array:
        """Two stages that share a time estimate the Jacobian's size by their difference."""
        tableau = self.tableau
        twins = [j for j, node in enumerate(tableau.nodes[: tableau.last]) if node == 1]
        if not twins or tableau.stiff_step == np.inf:
            return jnp.bool_(False)
        gap = combine(tableau.weights - tableau.coupling[twins[-1]], stages)
        change = jnp.abs(stages[tableau.last] - stages[twins[-1]])
        return total(change - tableau.stiff_step * jnp.abs(gap)) > 0

    def interpolation_weights(self, theta: jax.Array) -> jax.Array:
        terms = jnp.unstack(barrier(_as(self.tableau.interpolant, theta)))
        weights = terms[-1]
        for k in reversed(range(len(terms) - 1)):
            weights = terms[k] + (theta if k % 2 else 1 - theta) * weights
        return theta * weights
