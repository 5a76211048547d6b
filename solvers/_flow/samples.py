"""A backward pass by plain autodiff, over a batch in which some samples have failed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.closures import hoist
from adjoint._tracing.loops import select
from adjoint._tracing.varying import varying_axes
from adjoint._trees import PyTree, is_differentiable

from .._lax.pullback import leading
from .._problem.options import marked_leaves
from .._problem.problem import Problem, Start
from .._problem.status import Status, first_failure

UNREPORTED = -1
"""The status of a sample whose gradient is NaN because the value that it is asked of is."""


def frozen(tree: PyTree) -> PyTree:
    """With no derivative. Python's numbers stay as they are."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_differentiable(x) else x, tree)


@jax.custom_jvp
def following(values: PyTree, leader: PyTree) -> PyTree:
    """`values`, with the derivative of `leader`, which is the same but for rounding."""
    return values


following.defjvp(lambda primals, dots: (following(*primals), dots[1]))


def where(flags: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`flags` has the leading axes of each array of `chosen`. `otherwise` may be one number."""

    def pick(x: jax.Array, other: PyTree) -> jax.Array:
        return select(leading(flags, x), x, other)

    return jax.tree.map(pick, chosen, jax.tree.broadcast(otherwise, chosen))


def either(
    flag: jax.Array, chosen: Callable[[], PyTree], otherwise: Callable[[], PyTree]
) -> PyTree:
    """`lax.cond`: no NaN of the branch that is not taken reaches a derivative."""
    axes = varying_axes(flag)
    if not axes:
        return jax.lax.cond(flag, chosen, otherwise)

    # Inside `shard_map`, JAX cannot batch a branch that reads a constant.
    def gated(branch: Callable[[], PyTree], is_taken: jax.Array) -> PyTree:
        def gate(x: jax.Array) -> jax.Array:
            return (
                select(is_taken, x, frozen(x))
                if is_differentiable(x) and varying_axes(x) >= axes
                else x
            )

        return jax.tree.map(gate, hoist(branch))()

    return select(flag, gated(chosen, flag), gated(otherwise, ~flag))


def nan_unless(ok: jax.Array, tree: PyTree) -> PyTree:
    """By a product, so that tangents are NaN too."""
    return jax.tree.map(lambda x: x * where(ok, jnp.ones_like(x), jnp.nan), tree)


def _own_leaves(problem: Problem) -> PyTree:
    """For each leaf, whether it leads with the batch axis."""
    times = problem.start.ts.ndim == 2
    flags: PyTree = Start._make([times, times, *[problem.settings.batch] * 3])
    leaves = [
        *jax.tree.leaves(marked_leaves(problem.system)),
        *jax.tree.leaves(jax.tree.broadcast(flags, problem.start)),
    ]
    structure: PyTree = jax.tree.structure(problem)
    return jax.tree.unflatten(structure, leaves + [False] * (structure.num_leaves - len(leaves)))


def _in_each(test: Callable[[jax.Array], jax.Array], tree: PyTree, axes: int) -> jax.Array:
    """Whether `test` holds at any entry, for each index of the leading `axes`."""
    flags = (test(x).any(tuple(range(axes, x.ndim))) for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_or, flags, jnp.bool_(False))


def _is_not_finite(x: jax.Array) -> jax.Array:
    return ~jnp.isfinite(x)


class Wanting(NamedTuple):
    """Which samples have a cotangent to pull back.

    A zero cotangent does not stop a NaN. So each other sample borrows the numbers of one of these,
    and adds zero to the gradient of what they share.
    """

    problem: Problem
    wanted: jax.Array
    status: jax.Array

    @classmethod
    def of(cls, problem: Problem, status: jax.Array, bars: PyTree) -> "Wanting":
        """`status` is a failure for each sample that has no gradient to give."""
        wanted = _in_each(lambda x: x != 0, bars, status.ndim)
        bad = _in_each(_is_not_finite, bars, status.ndim), Status.COTANGENT_NOT_FINITE
        return cls(problem, wanted, select(wanted, first_failure(status, bad), 0))

    @property
    def live(self) -> jax.Array:
        return self.wanted & (self.status == 0)

    def lent(self, tree: PyTree) -> PyTree:
        """For arrays that each sample has for itself."""
        if not self.problem.settings.batch:
            return tree
        return where(self.live, tree, jax.tree.map(lambda x: x[jnp.argmax(self.live)][None], tree))

    def lent_problem(self) -> Problem:
        own, shared = eqx.partition(self.problem, _own_leaves(self.problem))
        return eqx.combine(self.lent(own), shared)

    def finished(self, y0_bar: jax.Array, bar: Problem) -> tuple[jax.Array, Problem, jax.Array]:
        """The cotangents, zero or NaN where they should be, and the status of the pass."""
        own, shared = eqx.partition(bar, _own_leaves(self.problem))
        own = where(self.live, (y0_bar, own), 0)
        shared = where(jnp.any(self.live), shared, 0)
        broken = _in_each(_is_not_finite, own, self.status.ndim)
        broken |= self.live & ~jnp.any(broken) & _in_each(_is_not_finite, shared, 0)
        status = first_failure(self.status, (broken, Status.DERIVATIVE_NOT_FINITE))
        (y0_bar, own), shared = nan_unless(status == 0, own), nan_unless(~status.any(), shared)
        return y0_bar, eqx.combine(own, shared), status
