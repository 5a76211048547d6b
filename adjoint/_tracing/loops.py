"""Loops that stay cheap under `vmap`.

JAX batches a `while_loop` whose samples stop at different times by copying its whole carry at each
round. Here the samples share one predicate, and the body itself leaves a finished sample alone.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from .._trees import PyTree
from .barrier import barrier
from .jaxpr_key import ComparableJaxpr
from .varying import vary, varying_axes

Carry = TypeVar("Carry")


@jax.custom_batching.custom_vmap
def any_sample(flag: jax.Array) -> jax.Array:
    """Whether a scalar is true in any sample of any enclosing `vmap`."""
    return flag


@any_sample.def_vmap
def _any_sample_rule(size: int, batched: PyTree, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_sample(jnp.any(barrier(flag))), False


@jax.custom_batching.custom_vmap
def most_of_any_sample(values: jax.Array) -> jax.Array:
    """The largest, and at least zero, over the samples of any enclosing `vmap`."""
    return values


@most_of_any_sample.def_vmap
def _most_of_any_sample_rule(size: int, batched: PyTree, values: jax.Array) -> PyTree:
    return most_of_any_sample(values.max(axis=0, initial=0)), False


@jax.custom_batching.custom_vmap
def _own_predicate(flag: jax.Array) -> jax.Array:
    """A loop's predicate as its body sees it: true, unless samples of a `vmap` may differ."""
    return vary(jnp.bool_(True), varying_axes(flag))


@_own_predicate.def_vmap
def _own_predicate_rule(size: int, batched: PyTree, flag: jax.Array) -> tuple[jax.Array, bool]:
    return (barrier(flag), True) if batched[0] else (_own_predicate(flag), False)


@jax.custom_batching.custom_vmap
def batched_together(tree: Carry) -> Carry:
    """`tree`, with all its arrays mapped by a `vmap` that maps any. JAX finds which parts of a
    carry are mapped by going over the loop until no more turn up, and this saves it the search."""
    return tree


@batched_together.def_vmap
def _batched_together_rule(size: int, batched: PyTree, tree: PyTree) -> tuple[PyTree, PyTree]:
    tree = mapped_throughout(size, batched[0], tree)
    return batched_together(tree), jax.tree.map(lambda _: True, tree)


def mapped_throughout(size: int, batched: PyTree, tree: PyTree) -> PyTree:
    """In a rule of `custom_vmap`, `tree` with the mapped axis on every array."""
    return jax.tree.map(lambda x, b: x if b else jax.lax.broadcast(x, (size,)), tree, batched)


def loop(
    active: Callable[[Carry], jax.Array], body: Callable[[Carry, jax.Array], Carry], carry: Carry
) -> Carry:
    """Repeat `body(carry, active(carry))` while any sample is active."""
    axes = varying_axes(carry)
    return jax.lax.while_loop(
        lambda c: any_sample(active(c)),
        lambda c: vary(body(c, _own_predicate(active(c))), axes),
        vary(carry, axes),
    )


def when(flag: jax.Array, change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`change(carry)` where `flag` is true. It is not run if that is so for no sample."""
    axes = varying_axes((flag, carry))
    return jax.lax.cond(
        any_sample(flag),
        lambda c: vary(select(_own_predicate(flag), change(c), c), axes),
        lambda c: c,
        vary(carry, axes),
    )


def repeat(
    start: int,
    stop: ArrayLike,
    body: Callable[[jax.Array, Carry], Carry],
    carry: Carry,
    like: PyTree,
    step: int = 1,
) -> Carry:
    """`body(j, carry)` for `j` in `range(start, stop, step)`. The carry varies over devices as
    `like` does."""
    axes = varying_axes(like)
    first: Any = np.int32(start)
    stop = np.int32(stop) if isinstance(stop, int) else stop
    return jax.lax.while_loop(
        lambda c: jax.lax.lt(c[0], stop) if step > 0 else jax.lax.lt(stop, c[0]),
        lambda c: (jax.lax.add(c[0], np.int32(step)), vary(body(*c), axes)),
        (first, vary(carry, axes)),
    )[1]


def repeat_or_unroll(
    rounds: range, body: Callable[[Any, Carry], Carry], carry: Carry, like: PyTree, longest: int
) -> Carry:
    """`repeat`, except that a body of up to `longest` equations is written out, and gets `j` as a
    Python number."""
    if longest:
        traced = ComparableJaxpr(jax.make_jaxpr(body)(np.int32(0), carry).jaxpr)
        if sum(1 for _ in traced.equations()) <= longest:
            for j in rounds:
                carry = body(j, carry)
            return carry
    return repeat(rounds.start, rounds.stop, body, carry, like)


def select(flag: ArrayLike, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` over two pytrees, which is quicker to trace for a scalar `flag`."""

    def pick(a: Any, b: Any) -> PyTree:
        if a is b:
            return a
        shape, dtype = np.broadcast_shapes(np.shape(a), np.shape(b)), jnp.result_type(a, b)
        if np.shape(flag) not in ((), shape):
            return jnp.where(flag, a, b)
        return jax.lax.select(flag, _as(a, shape, dtype), _as(b, shape, dtype))

    return jax.tree.map(pick, chosen, otherwise)


def _as(x: Any, shape: tuple[int, ...], dtype: DTypeLike) -> PyTree:
    if not isinstance(x, jax.Array):
        x = np.asarray(x, dtype)
    elif x.dtype != dtype:
        x = x.astype(dtype)
    return x if x.shape == shape else jnp.broadcast_to(x, shape)


def read(rows: PyTree, index: jax.Array | int) -> PyTree:
    """One row of each array of a pytree. An index past the end reads the last row."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
        rows,
    )


@jax.custom_jvp
def write(rows: Carry, index: jax.Array | int, row: PyTree) -> Carry:
    """Replace one row of each array of a pytree, in place where XLA can."""
    return _write_along(0, rows, index, row)


@functools.partial(write.defjvp, symbolic_zeros=True)
def _write_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """JAX's own tangent of a `custom_vmap` recurses without end if only the tangents are mapped."""

    def moved(*dots: PyTree) -> PyTree:
        if all(isinstance(dot, SymbolicZero) for dot in dots):
            return dots[0]
        x, new = (jnp.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d for d in dots)
        return _update_row(0, x, primals[1], new)

    return write(*primals), jax.tree.map(moved, tangents[0], tangents[2])


def _write_along(axis: int, rows: Carry, index: jax.Array | int, row: PyTree) -> Carry:
    @jax.custom_batching.custom_vmap
    def update(rows: Carry, index: jax.Array, row: PyTree) -> Carry:
        return jax.tree.map(lambda x, new: _update_row(axis, x, index, new), rows, row)

    # JAX would scatter even at an index that all samples share, and with an index for every axis.
    @update.def_vmap
    def rule(
        size: int, batched: PyTree, rows: PyTree, index: jax.Array | int, row: PyTree
    ) -> tuple[PyTree, PyTree]:
        rows, row = mapped_throughout(size, (batched[0], batched[2]), (rows, row))
        if batched[1]:
            each = jax.vmap(functools.partial(_update_row, axis) if axis else _scatter_row)
            result = jax.tree.map(lambda x, new: each(x, index, new), rows, row)
        else:
            result = _write_along(axis + 1, rows, index, row)
        return result, jax.tree.map(lambda _: True, result)

    return update(rows, index, row)


def _update_row(axis: int, x: jax.Array, index: jax.Array | int, new: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, new, index, axis, allow_negative_indices=False)


def _scatter_row(x: jax.Array, index: jax.Array | int, new: jax.Array) -> jax.Array:
    dimensions = jax.lax.ScatterDimensionNumbers(tuple(range(new.ndim)), (0,), (0,))
    return jax.lax.scatter(
        x,
        jnp.asarray(index)[None],
        new,
        dimensions,
        indices_are_sorted=True,
        unique_indices=True,
        mode="drop",
    )


def write_if(flag: jax.Array, rows: Carry, index: jax.Array | int, row: PyTree) -> Carry:
    return write(rows, index, select(flag, row, read(rows, index)))


@jax.custom_batching.custom_vmap
def add_at(vector: jax.Array, places: jax.Array, parts: jax.Array) -> jax.Array:
    """Add a few `parts` to a vector. Places outside it are left out. It is a loop, since XLA:CPU
    cannot put a scatter in one kernel with other work."""

    def add(j: jax.Array, vector: jax.Array) -> jax.Array:
        place, part = read((places, parts), j)
        inside = (place >= 0) & (place < len(vector))
        return write(vector, place, read(vector, place) + select(inside, part, 0))

    return repeat(0, len(places), add, vector, (vector, places, parts))


@add_at.def_vmap
def _add_at_rule(size: int, batched: PyTree, *arrays: jax.Array) -> tuple[jax.Array, bool]:
    def one(vector: jax.Array, places: jax.Array, parts: jax.Array) -> jax.Array:
        return vector.at[places].add(parts, mode="drop", wrap_negative_indices=False)

    return jax.vmap(one)(*mapped_throughout(size, tuple(batched), arrays)), True


def blank_rows(count: int, row_like: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), row_like)
