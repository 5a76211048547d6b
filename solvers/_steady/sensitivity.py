"""How the conservation laws change with the parameters of the field."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree, is_differentiable

from .._algebra.jacobian import uneven
from .._problem.problem import Problem
from .laws import Laws


class Sensitivity(NamedTuple):
    is_constant: jax.Array
    """Whether the laws are the same for other parameters. Their derivative would be only noise."""
    is_blurred: jax.Array
    """Whether they do change, and rounding leaves that change no digit."""
    hides_a_reaction: jax.Array
    """Whether a parameter breaks a law, by too little for the Jacobian to show it."""
    effects: list[PyTree]
    """For each leaf of the field, how fast each entry breaks the laws."""
    scales: list[PyTree]
    """How fast it changes the Jacobian at all."""

    @classmethod
    def of(cls, problem: Problem, laws: Laws) -> "Sensitivity":
        leaves, structure = jax.tree.flatten(problem.system.field)
        numbers, rest = eqx.partition(leaves, is_differentiable)
        rank, rows, eps = laws.rank, laws.row_sizes, problem.settings.eps
        conserved = laws.conserved * rows.T / rows

        def matrix(numbers: PyTree) -> jax.Array:
            field = jax.tree.unflatten(structure, eqx.combine(numbers, rest))
            changed = eqx.tree_at(lambda x: x.system.field, problem, field)
            return laws.matrix(changed) / rank.column_sizes

        def holds(found: jax.Array, share: float) -> jax.Array:
            return jnp.all(jnp.abs(conserved @ found) <= share * jnp.abs(found).max(0)[None])

        shares = vary(_scattered(numbers), varying_axes(rows))
        zeros = jax.tree.map(lambda x, share: jnp.where(x == 0, share, 0), numbers, shares)
        moved = jax.tree.map(lambda x, a, b: x + (x * a + b) / 16, numbers, shares, zeros)
        noise = 8 * rank.basis.shape[1] ** 0.5 * eps
        is_constant = holds(matrix(moved), noise)
        is_constant &= holds(jax.jvp(matrix, (numbers,), (zeros,))[1], eps**0.5)
        is_blurred = ~is_constant & (rank.weakest < min(1e6 * eps, 1e-2))

        # A law is broken by a change of the matrix that no combination of its rows can match.
        (size, count), span = rank.basis.shape, rank.basis * rank.is_independent[:, None]
        signs = np.random.default_rng(1).choice([-1, 1], count)
        right, weights = (jnp.asarray(x, rows.dtype) for x in (signs * uneven(count), uneven(size)))
        left, pull = weights @ conserved, jax.vjp(matrix, numbers)[1]
        pairs = (
            (left, right - span.T @ (span @ right)),
            (weights * signs[:size].astype(rows.dtype), right),
        )
        effects, scales = (pull(vary(jnp.outer(*pair), varying_axes(rows)))[0] for pair in pairs)

        def is_hidden(x: jax.Array, effect: jax.Array, scale: jax.Array) -> jax.Array:
            return jnp.any((x != 0) & _breaks(effect, scale) & (jnp.abs(x * effect) < 10 * noise))

        hidden = jax.tree.leaves(jax.tree.map(is_hidden, numbers, effects, scales))
        # The size of a zero is not known, so its effect may be any share of its scale.
        scales = jax.tree.map(
            lambda x, y: jnp.where(x == 0, 200 * eps**0.4 * y, y), numbers, scales
        )
        return cls(is_constant, is_blurred, jnp.any(jnp.array(hidden, bool)), effects, scales)

    def lacks_gradient(self, trained: list[bool]) -> jax.Array:
        """In the `trained` leaves of the field. A matrix is not judged, since its entries often
        move only together, as a Markov generator's do."""
        rows = zip(self.effects, self.scales, trained, strict=True)
        each = [
            self.is_blurred | (effect.ndim < 2 and jnp.any(_breaks(effect, scale)))
            for effect, scale, flag in rows
            if flag and effect is not None
        ]
        return jnp.any(jnp.array(each, bool))

    def lacks_tangent(self, dots: list[jax.Array | None]) -> jax.Array:
        """Along these tangents of the field's leaves, whose effects may cancel."""
        effect = scale = jnp.zeros(())
        for own, size, dot in zip(self.effects, self.scales, dots, strict=True):
            if dot is not None:
                effect += jnp.sum(own * dot).real
                scale += jnp.linalg.norm(jnp.ravel(size * dot))
        return (self.is_blurred & (scale != 0)) | _breaks(effect, scale)


def _breaks(effect: PyTree, scale: PyTree) -> jax.Array:
    return jnp.abs(effect) > jnp.abs(scale) / 200


def _scattered(numbers: list[PyTree]) -> list[PyTree]:
    """A number from 0.5 to 1.5 for each entry."""
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda x: jnp.asarray(rng.uniform(0.5, 1.5, x.shape), x.dtype), numbers)
