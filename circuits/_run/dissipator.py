"""`Dissipator`: one jump operator of Lindblad's equation, and what it does to a density matrix."""

import functools
import itertools
from collections import defaultdict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import Array, Numbers, is_traced, mixed_dtypes
from .._base.checks import Fault, Wires, array_module, check_shape, finite_fault
from .._base.indexing import HIGHEST
from .._base.pauli_words import Word
from .._gates.constructors import MAX_MATRIX_WIRES, some_wires
from .._measure.observable import plain_array
from .._state.mixed_register import MixedRegister

_MOST_EXPANDED_WIRES = 4
_MOST_TERMS = 16
"""Its words on the row and the column are as many as the square of this."""

Turned = tuple[bool, Word]
"""Whether a word is multiplied by `i`, and the word."""
_Term = tuple[int, int, bool]
"""The two masks of a word on the operator's own wires, and whether the term is imaginary."""


@functools.cache
def _expansion(count: int) -> tuple[list[Word], np.ndarray]:
    """The words on some wires, and the matrix that takes a flat matrix to their coefficients."""
    x, z = np.array([[0, 1], [1, 0]]), np.diag([1, -1])
    letters: dict[str, np.ndarray] = {"I": x @ x, "X": x, "Y": 1j * x @ z, "Z": z}
    words = [Word(x, z) for x, z in itertools.product(range(2**count), repeat=2)]
    matrices = (
        functools.reduce(np.kron, [letters[word.letter(k)] for k in range(count)]) for word in words
    )
    return words, np.array([matrix.conj().ravel() for matrix in matrices]) / 2**count


class Dissipator(eqx.Module):
    """For an operator `L`, the map `rho -> L rho L† - (L† L rho + rho L† L) / 2`.

    An operator of few Pauli words is held as their real coefficients, and its map then joins the
    Hamiltonian's pass over the state. Any other is held as its matrix, and has no `terms`.
    """

    numbers: Array
    terms: tuple[_Term, ...] | None = eqx.field(static=True)
    wires: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    @mixed_dtypes()
    def of(cls, owner: str, given: Numbers, wires: Wires) -> "Dissipator":
        own, matrix = some_wires(owner, wires, MAX_MATRIX_WIRES), plain_array(given)
        check_shape(f"The matrix of {owner}", matrix, (2 ** len(own),) * 2, len(own))
        if not is_traced(matrix):
            finite_fault(f"The matrix of {owner}", matrix := np.asarray(matrix)).raise_if_known()
        if len(own) > _MOST_EXPANDED_WIRES:
            return cls(matrix, None, own)
        words, transform = _expansion(len(own))
        xp = array_module(matrix)
        coefficients = xp.sum(
            transform.astype(xp.result_type(matrix, 1j)) * matrix.reshape(1, -1), 1
        )
        parts = xp.concatenate([coefficients.real, coefficients.imag])
        kept = np.arange(len(parts)) if is_traced(parts) else np.flatnonzero(parts)
        if len(kept) > _MOST_TERMS:
            return cls(matrix, None, own)
        terms = tuple((*words[k % len(words)], k >= len(words)) for k in kept.tolist())
        return cls(parts[kept], terms, own)

    def _faults(self) -> list[Fault]:
        return [finite_fault("The matrix of a dissipator", self.numbers)]

    def _size(self) -> Array:
        xp = array_module(self.numbers)
        return xp.max(abs(xp.asarray(self.numbers)), initial=0) ** 2

    def as_words(self, register: MixedRegister, dtype: np.dtype) -> tuple[list[Turned], jax.Array]:
        """The map as words on the row's and the column's wires, and their real weights."""
        assert self.terms is not None
        rows, columns = (
            dict(enumerate(self.wires)),
            dict(enumerate(map(register.column, self.wires))),
        )
        products: dict[Word, np.ndarray] = defaultdict(
            lambda: np.zeros((len(self.numbers),) * 2, complex)
        )

        def on_both(row: Word, column: Word) -> Word:
            """On the column a word is conjugated, which changes the sign of each Y."""
            return row.moved(rows).times(column.moved(columns))[1]

        for (j, left), (k, right) in itertools.product(enumerate(self.terms), repeat=2):
            a, b, factor = Word(*left[:2]), Word(*right[:2]), 1j ** left[2] * (-1j) ** right[2]
            products[on_both(a, b)][j, k] += factor * (-1) ** b.y_count
            phase, square = b.times(a)
            products[on_both(square, Word(0, 0))][j, k] -= factor * phase / 2
            products[on_both(Word(0, 0), square)][j, k] -= (
                factor * phase * (-1) ** square.y_count / 2
            )
        numbers = jnp.asarray(self.numbers, jnp.finfo(dtype).dtype)
        forms = {
            (is_imaginary, word): form
            for word, product in products.items()
            for is_imaginary, part in ((False, product.real), (True, product.imag))
            if (form := (part + part.T) / 2).any()
        }
        stack = np.array(list(forms.values()), numbers.dtype).reshape(
            len(forms), *numbers.shape * 2
        )
        return list(forms), jnp.einsum("wjk,j,k->w", stack, numbers, numbers, precision=HIGHEST)

    def apply(self, register: MixedRegister, state: jax.Array) -> jax.Array:
        """The map, for an operator that is held as its matrix."""
        matrix = jnp.asarray(self.numbers, state.dtype)
        square = jnp.matmul(matrix.conj().T, matrix, precision=HIGHEST) / 2
        left = register.apply_matrix(square, self.wires, state)
        right = register.transposed.apply_matrix(square.conj(), self.wires, state)
        return register.rotate(matrix, self.wires, state) - left - right
