"""Pauli words as data, so that sums of about the same length share one compiled program.

All passes have one shape, and the loop reads their number from the plan.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import read, repeat

from .._base.arrays import Array
from .._base.indexing import gather
from .._base.pauli_words import Word
from .._kernel.interface import PaddedPlan
from .layouts import LONGEST_WRITTEN_OUT
from .pauli import add_rows, as_square, by_flips, in_rows, overlap_rows

_PASS = 4, LONGEST_WRITTEN_OUT
"""Its rows, and the words in a row."""


class _Passes(NamedTuple):
    x: Array
    z: Array
    words: Array
    """Which word fills each place of each row of each pass. Spare places hold one past the room."""
    places: Array
    """Where each word lies in that table. The padding lies one past its end."""
    y_counts: Array
    used: Array
    """The passes in use."""


def plan(words: Sequence[Word], room: int) -> PaddedPlan:
    """There is room for each word to take a row of its own."""
    x, z, y_counts = masks = np.zeros((3, room + 1), np.int32)
    masks[:, : len(words)] = np.reshape([(*word, word.y_count % 4) for word in words], (-1, 3)).T
    rows = in_rows(by_flips(words), _PASS[1], room)
    table = np.full((-(-room // _PASS[0]), *_PASS), room, np.int32)
    table.ravel()[: rows.size] = rows.ravel()
    places = np.full(room + 1, table.size, np.int32)
    places[rows.ravel()] = np.arange(rows.size)
    count = np.array(-(-len(rows) // _PASS[0]), np.int32)
    return PaddedPlan(_Passes(x[table[..., 0]], z[table], table, places[:-1], y_counts[:-1], count))


def _phases(passes: _Passes, state: jax.Array) -> jax.Array:
    return gather(jnp.array([1, -1j, -1, 1j], state.dtype), passes.y_counts)


def apply(plan: PaddedPlan, weights: jax.Array, state: jax.Array) -> jax.Array:
    """The sum of `weight * word`, on the state."""
    passes: _Passes = plan.arrays
    factors = jnp.pad(weights * _phases(passes, state), (0, 1))

    def add_pass(number: jax.Array, total: jax.Array) -> jax.Array:
        x, z, words = read(passes[:3], number)
        return add_rows(state, total, x, z, gather(factors, words))

    total = jnp.zeros_like(as_square(state))
    return repeat(0, passes.used, add_pass, total, (weights, state)).ravel()


def overlap(plan: PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array) -> jax.Array:
    """The real part of `left . word(right)` for each word, with `left` conjugated if asked."""
    passes: _Passes = plan.arrays

    def sum_pass(number: jax.Array, sums: jax.Array) -> jax.Array:
        found = overlap_rows(conjugate, True, left, right, *read(passes[:2], number)).ravel()
        places = passes.places - number * len(found)
        inside = jnp.clip(places, 0, len(found) - 1)
        return jnp.where(places == inside, gather(found, inside), sums)

    sums = jnp.zeros(len(passes.places), right.dtype)
    return (repeat(0, passes.used, sum_pass, sums, (left, right)) * _phases(passes, right)).real
