"""Permutes a state's wires, and applies matrices to them, without an array axis for each wire."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

HIGHEST = jax.lax.Precision.HIGHEST
"""For every contraction that carries a state: GPUs default to TF32."""


def qubits_of(state: jax.Array) -> int:
    return state.size.bit_length() - 1


def index_dtype(qubits: int) -> type[np.signedinteger]:
    """For the indices and masks of a state. JAX would cut 64-bit ones short without a word."""
    if qubits < 32:
        return np.int32
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"This call indexes the amplitudes of {qubits} wires, which takes 64-bit integers. "
            'Call jax.config.update("jax_enable_x64", True). Angles in float32 still give a '
            "complex64 state."
        )
    return np.int64


def leading(bits: Sequence[int], qubits: int) -> list[int]:
    """The order of bits, from the highest place, that has `bits` first and the rest as usual."""
    return [*bits, *(bit for bit in reversed(range(qubits)) if bit not in bits)]


def reorder(state: jax.Array, old: Sequence[int], new: Sequence[int]) -> jax.Array:
    """Transpose a state to a new order of bits. Bits that stay together share an axis."""
    runs: list[list[int]] = []
    for place in (old.index(bit) for bit in new):
        if runs and runs[-1][-1] + 1 == place:
            runs[-1].append(place)
        else:
            runs.append([place])
    source = sorted(runs)
    grouped = state.reshape([2 ** len(run) for run in source])
    return grouped.transpose([source.index(run) for run in runs]).reshape(state.shape)


def gather(values: jax.Array, index: jax.Array | np.ndarray, unique: bool = False) -> jax.Array:
    """`values[index]`, for an index known to be in range."""
    return values.at[index].get(
        mode="promise_in_bounds", unique_indices=unique, wrap_negative_indices=False
    )


def permute(states: jax.Array, high: jax.Array, low: jax.Array) -> jax.Array:
    """Each row, permuted. `high` and `low` give the source for each half of an index."""
    index = (high[:, None] | low[None]).reshape(1, -1)
    if states.size > np.iinfo(index.dtype).max:
        return gather(states.T, index[0], unique=True).T
    # As one flat gather, since XLA would transpose the rows to columns and back.
    starts = states.shape[1] * jnp.arange(len(states), dtype=index.dtype)
    return gather(states.ravel(), (starts[:, None] + index).ravel(), True).reshape(states.shape)


def spread_bits(places: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each half of an index, its bits moved to `places`, which are listed from the highest."""

    def table(part: jax.Array) -> jax.Array:
        index = jnp.arange(2 ** len(part), dtype=part.dtype)[:, None]
        shifts = jnp.arange(len(part), dtype=part.dtype)[None, ::-1]
        return jnp.sum((index >> shifts & 1) << part[None], axis=1, dtype=part.dtype)

    half = len(places) // 2
    return table(places[:half]), table(places[half:])


def apply_matrix(matrix: jax.Array, bits: Sequence[int], state: jax.Array) -> jax.Array:
    """A dense matrix on some bits of a flat state, the first of them its most significant."""
    usual, front = leading((), qubits_of(state)), leading(bits, qubits_of(state))
    rows = reorder(state, usual, front).reshape(len(matrix), -1)
    product = jnp.matmul(matrix.astype(state.dtype), rows, precision=HIGHEST)
    return reorder(product.reshape(-1), front, usual)
