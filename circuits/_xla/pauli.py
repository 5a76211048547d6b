"""Pauli words on XLA, in rows of words that flip the same bits. Rows share passes over the state.

A word takes `state[i]` to `(-i)^y_count (-1)^parity(i & z) state[i ^ x]`. Its signs are the outer
product of two short vectors, one for each half of the index.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._base.arrays import Array, take
from .._base.indexing import HIGHEST, gather, index_dtype, qubits_of
from .._base.pauli_words import Word
from .layouts import LONGEST_WRITTEN_OUT, product

# A pass is written out, so this bounds its compile time.
_MOST_WORDS_IN_A_PASS = 32


class _Rows(NamedTuple):
    x: np.ndarray | None
    """`None` if no row flips anything."""
    z: np.ndarray
    words: np.ndarray
    """Which word fills each place of each row. Spare places hold one past the last."""


def by_flips(words: Sequence[Word]) -> list[list[int]]:
    """The places of words that share their flips. In this order, the rows of a pass read the state
    at places close together."""
    groups: dict[int, list[int]] = defaultdict(list)
    for place, word in enumerate(words):
        groups[word.x].append(place)
    return [own for _, own in sorted(groups.items())]


def in_rows(groups: Sequence[list[int]], length: int, spare: int) -> np.ndarray:
    """Each group, cut into rows of one length."""
    rows = [own[start : start + length] for own in groups for start in range(0, len(own), length)]
    return np.array([row + [spare] * (length - len(row)) for row in rows], int).reshape(-1, length)


def _tables(words: Sequence[Word], qubits: int, fewest_rows: int = 1) -> list[_Rows]:
    """Words that share their flips, in the rows that waste least, and then the lone ones."""
    x, z = np.array([*words, Word(0, 0)], index_dtype(qubits)).T
    tables = []
    for lone in False, True:
        if groups := [own for own in by_flips(words) if (len(own) == 1) == lone]:
            length = _row_length(np.array([len(own) for own in groups]), fewest_rows)
            places = in_rows(groups, length, len(words))
            flips = x[places[:, 0]]
            tables.append(_Rows(flips if flips.any() else None, z[places], places))
    return tables


def _row_length(counts: np.ndarray, fewest_rows: int) -> int:
    def cost(length: int) -> float:
        """In signs of a word. A read is worth 3, and a long row's signs go through memory."""
        of_row = 3 + length if length <= LONGEST_WRITTEN_OUT else 15 + length / 2
        return np.sum(-(-counts // length)) * of_row

    longest = min(_MOST_WORDS_IN_A_PASS, -(-counts.sum() // fewest_rows))
    return min(range(1, longest + 1), key=cost)


def _in_passes(rows: _Rows, most_rows: int, spare_word: int) -> _Rows:
    """With a leading axis over passes."""
    count, length = rows.z.shape
    fit = _MOST_WORDS_IN_A_PASS // length if length <= LONGEST_WRITTEN_OUT else 1
    passes = -(-count // min(most_rows, fit))

    def split(table: np.ndarray, spare: int) -> np.ndarray:
        padding = np.full((-count % passes, *table.shape[1:]), spare, table.dtype)
        return np.concatenate([table, padding]).reshape(passes, -1, *table.shape[1:])

    x = None if rows.x is None else split(rows.x, 0)
    return _Rows(x, split(rows.z, 0), split(rows.words, spare_word))


def phases_of(words: Sequence[Word], dtype: DTypeLike) -> np.ndarray:
    return np.array([(1, -1j, -1, 1j)[word.y_count % 4] for word in words], dtype)


def _signs(z: Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each word, its signs over the high half of the index and over the low half."""
    low = qubits_of(state) // 2

    def table(masks: Array, bits: int) -> jax.Array:
        index = jax.lax.broadcasted_iota(z.dtype, (*z.shape, 2**bits), z.ndim)
        odd = jax.lax.population_count(masks[..., None] & index) & 1
        return (1 - 2 * odd).astype(state.real.dtype)

    return table(z >> low, qubits_of(state) - low), table(z, low)


def as_square(state: jax.Array) -> jax.Array:
    return state.reshape(-1, 2 ** (qubits_of(state) // 2))


def _flipped(state: jax.Array, x: Array | None) -> jax.Array:
    if x is not None:
        state = gather(state, jnp.arange(state.size, dtype=x.dtype) ^ x, unique=True)
    return as_square(state)


def add_rows(
    state: jax.Array, total: jax.Array, x: Array | None, z: Array, factors: jax.Array
) -> jax.Array:
    """One pass: `total` plus the sum of `factor * word` on the state, less the words' phases."""
    high, low = _signs(z, state)
    high = factors[..., None] * high
    for row in range(len(z)):
        total += product(high[row].T, low[row]) * _flipped(state, None if x is None else x[row])
    return total


def overlap_rows(
    conjugate: bool, fused: bool, left: jax.Array, right: jax.Array, x: Array | None, z: Array
) -> jax.Array:
    """One pass: `left . word(right)` for each word, less its phase. `fused` writes short rows out,
    for a compiler that makes one kernel of them."""

    def sum_row(x: Array | None, z: Array) -> jax.Array:
        high, low = _signs(z, right)
        products = as_square(left.conj() if conjugate else left) * _flipped(right, x)
        if fused and len(z) <= LONGEST_WRITTEN_OUT:
            signs = zip(high[..., None], low[:, None], strict=True)
            return jnp.stack([jnp.sum(products * (a * b)) for a, b in signs])
        by_high = jnp.einsum("kl,hl->kh", low.astype(left.dtype), products, precision=HIGHEST)
        return jnp.sum(by_high * high, axis=1)

    return jnp.stack([sum_row(None if x is None else x[i], z[i]) for i in range(len(z))])


def apply(
    words: Sequence[Word], most_flips: int, weights: jax.Array, state: jax.Array
) -> jax.Array:
    """The sum of `weight * word`, on the state. A pass reads it with at most `most_flips` flips."""
    factors = jnp.pad(weights * phases_of(words, state.dtype), (0, 1))
    total = jnp.zeros_like(as_square(state))
    for table in _tables(words, qubits_of(state)):
        x, z, places = _in_passes(table, most_flips, len(words))
        passes = x, z, gather(factors, places.astype(np.int32))
        total, _ = jax.lax.scan(lambda t, rows: (add_rows(state, t, *rows), None), total, passes)
    return total.ravel()


def overlap(
    words: Sequence[Word], most_flips: int, conjugate: bool, left: jax.Array, right: jax.Array
) -> jax.Array:
    """The real part of `left . word(right)` for each word, with `left` conjugated if asked."""

    def sum_pass(rows: tuple[jax.Array | None, jax.Array]) -> jax.Array:
        return overlap_rows(conjugate, most_flips > 1, left, right, *rows)

    # XLA unrolls a loop of one row, and then holds its products beside the other loop's.
    tables = _tables(words, qubits_of(right), fewest_rows=2)
    tables = [_in_passes(table, most_flips, len(words)) for table in tables]
    sums = jnp.concatenate([jax.lax.map(sum_pass, (x, z)).ravel() for x, z, _ in tables])
    order = np.concatenate([table.words.ravel() for table in tables])
    places = np.argsort(order, kind="stable")[: len(words)]
    return (take(sums, places) * phases_of(words, right.dtype)).real
