"""`Register`: the operations on a state that measurements and pulses are built from.

`ShardedRegister` has the same operations for a state that is split over devices, and
`MixedRegister` for a density matrix.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from .._base.arrays import Array
from .._base.indexing import HIGHEST, apply_matrix, index_dtype, leading, reorder
from .._base.pauli_words import Word
from .._dispatch.backend import Backend
from .._dispatch.pauli import Words, apply_words, costate_and_energy, quadratic_form, word_overlaps
from .._dispatch.sparse import apply_sparse
from .._kernel.sparse import Csr, multiply_entries


@dataclasses.dataclass(frozen=True)
class Register:
    """A flat state of `wires` on one device. The first wire is the most significant."""

    wires: tuple[int, ...]
    backend: Backend
    is_mixed: ClassVar[bool] = False

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """Each wire's bit in the index."""
        return {wire: place for place, wire in enumerate(reversed(self.wires))}

    def bits(self, wires: Sequence[int]) -> list[int]:
        return [self.places[wire] for wire in wires]

    def inner(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """`<left|right>`."""
        return jnp.sum(left.conj() * right)

    def mean(self, state: jax.Array, image: jax.Array) -> jax.Array:
        """The expectation of the operator that takes `state` to `image`."""
        return self.inner(state, image)

    def rotate(self, matrix: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        """The state after a gate, where `apply_matrix` gives its image under an operator."""
        return self.apply_matrix(matrix, wires, state)

    def apply_matrix(self, matrix: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        return apply_matrix(matrix, self.bits(wires), state)

    def apply_words(self, words: Words, weights: jax.Array, state: jax.Array) -> jax.Array:
        """The sum of `weight * word`, for real weights."""
        return apply_words(self.backend, self._as_given_to_kernels(words), weights, state)

    def costate_and_energy(
        self, words: Words, weights: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The conjugate of `apply_words`, and the expectation of that sum."""
        return costate_and_energy(self.backend, self._as_given_to_kernels(words), weights, state)

    def expect_words(self, words: Words, state: jax.Array) -> jax.Array:
        overlaps = functools.partial(word_overlaps, self.backend)
        if isinstance(words, Sequence):
            return quadratic_form(functools.partial(overlaps, self.placed(words)), state)
        return quadratic_form(overlaps, words, state)

    def apply_sparse(self, matrix: Csr, wires: Sequence[int], state: jax.Array) -> jax.Array:
        return self._unrows(
            wires, apply_sparse(self.backend, matrix, self._rows(wires, state).ravel())
        )

    def apply_entries(
        self, values: Array, rows: Array, columns: Array, wires: Sequence[int], state: jax.Array
    ) -> jax.Array:
        """The matrix that has `values` at `rows` and `columns`."""
        return self._unrows(
            wires, multiply_entries(values, rows, columns, self._rows(wires, state))
        )

    def project(self, vector: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        """`|vector><vector|` on the wires."""
        vector = vector.astype(state.dtype)
        return self.expand(vector, wires, self.contract(vector, wires, state))

    def contract(self, vector: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        """`<vector|` on the wires, which leaves a state of the others."""
        return jnp.sum(vector.conj()[:, None] * self._rows(wires, state), axis=0)

    def expand(self, vector: jax.Array, wires: Sequence[int], rest: jax.Array) -> jax.Array:
        """`vector` on the wires, and `rest` on the others."""
        return self._unrows(wires, vector[:, None] * rest[None])

    def prepare(self, vector: jax.Array, wires: Sequence[int]) -> jax.Array:
        """`vector` on the wires, and 0 on the others."""
        others = 2 ** (len(self.wires) - len(wires))
        return self._unrows(wires, jnp.pad(vector[:, None], [(0, 0), (0, others - 1)]))

    def select(self, wires: Sequence[int], values: Sequence[int], state: jax.Array) -> jax.Array:
        """The state where the wires hold the values, and zero elsewhere."""
        mask = sum(1 << bit for bit in self.bits(wires))
        wanted = sum(value << bit for value, bit in zip(values, self.bits(wires), strict=True))

        def matches(first: int, end: int) -> jax.Array:
            """Half of the index at a time, which 32 bits hold for any state."""
            own = 2 ** (end - first) - 1
            return jnp.arange(own + 1) & (mask >> first & own) == wanted >> first & own

        half = len(self.wires) // 2
        chosen = matches(half, len(self.wires))[:, None] & matches(0, half)[None]
        return jnp.where(chosen, state.reshape(chosen.shape), 0).reshape(-1)

    def probabilities(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        return jnp.sum(self._rows(wires, state.real**2 + state.imag**2), axis=1)

    def density_matrix(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        return self._traced_out(wires, state, state)

    def _traced_out(self, wires: Sequence[int], left: jax.Array, right: jax.Array) -> jax.Array:
        """`|left><right|`, traced over the other wires."""
        rows, columns = self._rows(wires, left), self._rows(wires, right)
        return jnp.matmul(rows, columns.conj().T, precision=HIGHEST)

    def sample(self, key: jax.Array, shots: int, state: jax.Array) -> jax.Array:
        """A row of bits for each shot, with a column for each wire."""
        return draw_bits(key, shots, state.real**2 + state.imag**2)

    def placed(self, words: Sequence[Word]) -> tuple[Word, ...]:
        return tuple(word.moved(self.places) for word in words)

    def _as_given_to_kernels(self, words: Words) -> Words:
        return self.placed(words) if isinstance(words, Sequence) else words

    def _rows(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        count = len(self.wires)
        front = reorder(state, leading((), count), leading(self.bits(wires), count))
        return front.reshape(2 ** len(wires), -1)

    def _unrows(self, wires: Sequence[int], rows: jax.Array) -> jax.Array:
        count = len(self.wires)
        return reorder(rows.reshape(-1), leading(self.bits(wires), count), leading((), count))


def draw_bits(key: jax.Array, shots: int, weights: jax.Array) -> jax.Array:
    """Draw indices in proportion to `weights`, one bit after another.

    Each bit compares two sums of like size, so single precision serves at any number of qubits,
    where a running total would swallow the small probabilities.
    """
    levels = [weights]
    while len(levels[-1]) > 2:
        levels.append(levels[-1].reshape(-1, 2).sum(axis=1))
    chances = jax.random.uniform(key, (len(levels), shots), weights.dtype)
    # From the middle of each step of the generator: a chance of 0 would pick any rounding error.
    chances += float(jnp.finfo(weights.dtype).eps) / 2
    index = jnp.zeros(shots, index_dtype(len(levels)))
    bits = []
    for level, chance in zip(reversed(levels), chances, strict=True):
        zero, one = level.reshape(-1, 2)[index].T
        bits.append((chance < one / (zero + one)).astype(jnp.int32))
        index = 2 * index + bits[-1].astype(index.dtype)
    return jnp.stack(bits, axis=1)
