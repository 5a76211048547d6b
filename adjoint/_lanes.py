"""Loops that stay cheap under `vmap`.

JAX batches a `while_loop` whose lanes stop at different times by copying its whole carry at each
round. Here the lanes share one predicate, and the body itself leaves a finished lane alone.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ._varying import vary, varying_axes

Carry = TypeVar("Carry")


@jax.custom_batching.custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """Whether a scalar is true in any lane of any enclosing `vmap`."""
    return flag


@any_lane.def_vmap
def _any_lane_rule(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(jnp.any(flag)), False


def loop(
    active: Callable[[Carry], jax.Array], body: Callable[[Carry, jax.Array], Carry], carry: Carry
) -> Carry:
    """Repeat `body(carry, active(carry))` while any lane is active."""
    axes = varying_axes(carry)
    return jax.lax.while_loop(
        lambda c: any_lane(active(c)), lambda c: vary(body(c, active(c)), axes), vary(carry, axes)
    )


def repeat(
    start: int, stop: Any, body: Callable[[jax.Array, Carry], Carry], carry: Carry, like: Any
) -> Carry:
    """`lax.fori_loop` with 32-bit counts. The carry varies over devices as `like` does."""
    axes = varying_axes(like)
    stop = np.int32(stop) if isinstance(stop, int) else stop
    return jax.lax.fori_loop(
        np.int32(start), stop, lambda j, c: vary(body(j, c), axes), vary(carry, axes)
    )


def select(flag: jax.Array, chosen: Carry, otherwise: Carry) -> Carry:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), chosen, otherwise)


def read(rows: Any, index: Any) -> Any:
    """One row of each array of a pytree. An index past the end reads the last row."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
        rows,
    )


def write(rows: Carry, index: Any, row: Any) -> Carry:
    """Replace one row of each array of a pytree, in place where XLA can."""
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(
            x, new, index, 0, allow_negative_indices=False
        ),
        rows,
        row,
    )


def write_if(flag: jax.Array, rows: Carry, index: Any, row: Any) -> Carry:
    return write(rows, index, select(flag, row, read(rows, index)))


def blank_rows(count: int, row_like: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), row_like)
