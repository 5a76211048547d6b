"""A sparse matrix times a state, in plain JAX."""

import jax
import jax.numpy as jnp

from .._base.arrays import Array, over_samples

Csr = tuple[jax.Array, jax.Array, jax.Array]
"""A sparse matrix's values, their columns, and where each row starts."""


def csr_rows(matrix: Csr) -> jax.Array:
    """The row of each stored value. Padding past the last row gets a row that is out of range."""
    values, _, starts = matrix
    return jnp.cumsum(jnp.zeros(len(values), starts.dtype).at[starts[1:]].add(1, mode="drop"))


def multiply_entries(values: Array, rows: Array, columns: Array, matrix: jax.Array) -> jax.Array:
    """`matrix`, times the square one that has `values` at `rows` and `columns`."""
    gathered = matrix.at[columns].get(mode="fill", fill_value=0)
    return jax.ops.segment_sum(values.astype(matrix.dtype)[:, None] * gathered, rows, len(matrix))


def multiply_sparse(transposed: bool, *operands: jax.Array) -> jax.Array:
    """The default of `Kernel.apply_sparse`."""

    def one(
        values: jax.Array, columns: jax.Array, starts: jax.Array, state: jax.Array
    ) -> jax.Array:
        rows = csr_rows((values, columns, starts))
        rows, columns = (columns, rows) if transposed else (rows, columns)
        return multiply_entries(values, rows, columns, state.reshape(len(starts) - 1, -1)).ravel()

    return over_samples(one, *operands)
