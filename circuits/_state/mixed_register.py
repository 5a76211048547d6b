"""`MixedRegister`: a density matrix, held as a state on twice its wires."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import take
from .._base.checks import MOST_DRIFT
from .._base.indexing import leading, reorder
from .._dispatch.backend import Backend
from .._dispatch.pauli import Words
from .register import Register, draw_bits


@dataclasses.dataclass(frozen=True)
class MixedRegister(Register):
    """The index holds a row of the matrix, any classical bits, and a column. There is a matrix for
    each value of the bits, and the state of the qubits is their sum.

    The row has the circuit's own wires, so `Register`'s operators multiply from the left.
    """

    qubits: int
    is_mixed = True

    @classmethod
    def of(cls, qubits: int, spare_wires: int, backend: Backend) -> "MixedRegister":
        return cls(tuple(range(2 * qubits + spare_wires)), backend, qubits)

    @property
    def spare_wires(self) -> int:
        return len(self.wires) - 2 * self.qubits

    def column(self, wire: int) -> int:
        """The wire that holds this one's bit of the column."""
        return wire + self.qubits + self.spare_wires

    @functools.cached_property
    def transposed(self) -> Register:
        """The same state, with the names of the row's wires and the column's exchanged."""
        rows, end = self.wires[: self.qubits], self.column(0)
        return Register((*self.wires[end:], *self.wires[self.qubits : end], *rows), self.backend)

    def _matrices(self, state: jax.Array) -> jax.Array:
        return state.reshape(2**self.qubits, -1, 2**self.qubits)

    def _off_diagonals(self, flips: Sequence[int], state: jax.Array) -> jax.Array:
        """The entries at row `i` and column `i ^ flip`, by flip, `i` and classical bits."""
        rows = jnp.arange(2**self.qubits, dtype=np.int32)[None]
        index = self._matrices(state).at[rows, :, rows ^ np.array(flips, np.int32)[:, None]]
        return index.get(mode="promise_in_bounds", unique_indices=True)

    def _populations(self, state: jax.Array) -> jax.Array:
        """Over the row's wires and the classical bits. Rounding must not make one negative."""
        diagonal = self._off_diagonals([0], state).real.ravel()
        return diagonal - jax.lax.stop_gradient(jnp.minimum(diagonal, 0))

    def mean(self, state: jax.Array, image: jax.Array) -> jax.Array:
        return self._off_diagonals([0], image).sum()

    def rotate(self, matrix: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        turned = self.apply_matrix(matrix, wires, state)
        return self.transposed.apply_matrix(matrix.conj(), wires, turned)

    def expect_words(self, words: Words, state: jax.Array) -> jax.Array:
        """A word reads one entry in each row, which is far less than a pass over the matrix."""
        assert isinstance(words, Sequence)
        places = {wire: self.qubits - 1 - wire for wire in range(self.qubits)}
        flips, signs = np.array([word.moved(places) for word in words], np.int32).T
        distinct, which = np.unique(flips, return_inverse=True)
        entries = take(self._off_diagonals(distinct.tolist(), state).sum(axis=2), which)
        # Without the barrier, XLA would work out every sign as it compiles.
        rows = jax.lax.optimization_barrier(jnp.arange(2**self.qubits, dtype=np.int32))
        is_odd = jax.lax.population_count(rows[None] & signs[:, None]) & 1
        phases = np.array([(1, 1j, -1, -1j)[word.y_count % 4] for word in words], state.dtype)
        return (phases * jnp.where(is_odd, -entries, entries).sum(axis=1)).real

    def prepare(self, vector: jax.Array, wires: Sequence[int]) -> jax.Array:
        pure = Register(self.wires[: self.qubits], self.backend).prepare(vector, wires)
        return self.holding(pure[:, None] * pure.conj()[None])

    def holding(self, matrix: jax.Array) -> jax.Array:
        """The state that is this density matrix, with its classical bits at 0."""
        return jnp.pad(matrix[:, None], [(0, 0), (0, 2**self.spare_wires - 1), (0, 0)]).ravel()

    def probabilities(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        diagonal = Register(self.wires[: self.column(0)], self.backend)
        return diagonal._rows(wires, self._populations(state)).sum(axis=1)

    def density_matrix(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        whole, count = self._matrices(state).sum(axis=1), self.qubits
        columns = leading([count - 1 - wire for wire in wires], count)
        order = [bit + count for bit in columns] + columns
        kept, rest = 2 ** len(wires), 2 ** (count - len(wires))
        grouped = reorder(whole, leading((), 2 * count), order).reshape(kept, rest, kept, rest)
        reduced = jnp.diagonal(grouped, axis1=1, axis2=3).sum(axis=2)
        # Rounding moves the trace, and would add up over a user's loop.
        trace = jax.lax.stop_gradient(jnp.trace(reduced).real)
        return reduced * jnp.where(abs(trace - 1) > MOST_DRIFT, 1 / trace, 1).astype(state.dtype)

    def sample(self, key: jax.Array, shots: int, state: jax.Array) -> jax.Array:
        """With a column for each of the row's wires, and then for each classical bit."""
        return draw_bits(key, shots, self._populations(state))
