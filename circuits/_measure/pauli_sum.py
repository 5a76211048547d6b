"""`PauliSum`: a weighted sum of Pauli words."""

import functools
import itertools
import operator
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._base.arrays import Array, Numbers, add_up, is_traced, mixed_dtypes
from .._base.bits import bits_of, packed
from .._base.checks import Fault, array_module, finite_fault, tolerance
from .._base.pauli_words import Word, distinct, shared_bases
from .._state.register import Register
from .observable import Eigenbasis, Observable, plain_array, scalar

MAX_PRODUCT_TERMS = 2_000_000

TO_Z_BASIS = {
    "I": np.eye(2, dtype=complex),
    "Z": np.eye(2, dtype=complex),
    "X": np.array([[1, 1], [1, -1]], complex) / np.sqrt(2),
    "Y": np.array([[1, -1j], [1, 1j]]) / np.sqrt(2),
}


class _Words(tuple[Word, ...]):
    """Words that are already parsed. Their sum, as a step in arithmetic, may be non-Hermitian.

    Unlike a plain tuple it is one leaf, so Equinox does not walk it for each new sum.
    """

    @functools.cached_property
    def support(self) -> int:
        return functools.reduce(operator.or_, (word.support for word in self), 0)

    def masks(self, qubits: int) -> np.ndarray:
        """A row of x and z for each word, over the bits of a state's index."""
        known = vars(self).setdefault("_masks", {})
        if qubits not in known:
            wires = np.fromiter(itertools.chain.from_iterable(self), np.int64, 2 * len(self))
            known[qubits] = packed(wires, range(qubits)).reshape(-1, 2)
        return known[qubits]


class PauliSum(Observable):
    """A weighted sum of Pauli words, such as `PauliSum([0.5, -1.0], ["X0 Z3", "Y1"])`.

    A word lists Pauli letters, each followed by its wire, and `""` is the identity. The
    coefficients are real, and may be trained. A sum or a product of Pauli sums is a Pauli sum too.
    """

    coefficients: Array
    _words: _Words = eqx.field(static=True)

    def __init__(self, coefficients: Numbers, words: "Sequence[str] | _Words") -> None:
        if isinstance(words, str):
            raise TypeError(f"PauliSum takes a list of words, but got {words!r}. Pass [{words!r}].")
        self.coefficients = plain_array(coefficients)
        self._words = words if isinstance(words, _Words) else _Words(map(Word.parse, words))
        if self.coefficients.shape != (len(self._words),):
            raise ValueError(
                f"PauliSum got coefficients of shape {self.coefficients.shape} for "
                f"{len(self._words)} words. Give one number for each word."
            )
        if not isinstance(words, _Words) and not is_traced(self.coefficients):
            for fault in self._faults():
                fault.raise_if_known()

    @property
    def words(self) -> list[str]:
        return [str(word) for word in self._words]

    @property
    def wires(self) -> tuple[int, ...]:
        """The wires that it acts on, in ascending order."""
        return tuple(bits_of(self._words.support))

    @property
    def _off_diagonal_wires(self) -> Sequence[int]:
        return bits_of(functools.reduce(operator.or_, (word.x for word in self._words), 0))

    def __len__(self) -> int:
        return len(self._words)

    def __repr__(self) -> str:
        is_array = isinstance(self.coefficients, np.ndarray | jax.Array)
        if not is_array or is_traced(self.coefficients) or self.coefficients.ndim != 1:
            return f"<PauliSum of {len(self)} terms>"
        shown = zip(np.asarray(self.coefficients)[:8], self._words, strict=False)
        terms = " + ".join(f"{coefficient:.6g} [{word}]" for coefficient, word in shown)
        return f"<PauliSum {terms}{f' + {len(self) - 8} more' * (len(self) > 8)}>"

    def simplified(self) -> "PauliSum":
        """The same operator, with the terms of each repeated word added together."""
        words, places = distinct(self._words)
        if is_traced(self.coefficients):
            merged: Array = add_up(
                jnp.asarray(self.coefficients), np.array(places, int), len(words)
            )
        else:
            merged = np.zeros(len(words), self.coefficients.dtype)
            np.add.at(merged, places, np.asarray(self.coefficients))
            merged = merged if merged.imag.any() else merged.real
        return PauliSum(merged, _Words(words))

    def _weights(self, dtype: DTypeLike) -> jax.Array:
        """The coefficients' real parts, in the precision of a state of `dtype`."""
        if self.coefficients.shape != (len(self),):
            raise ValueError(
                f"A PauliSum of {len(self)} words holds coefficients of shape "
                f"{self.coefficients.shape}. If it is a stack of sums, use jax.vmap."
            )
        return jnp.asarray(self.coefficients.real, jnp.finfo(dtype).dtype)

    @mixed_dtypes()
    def __add__(self, other: Observable | ArrayLike) -> Observable:
        if not isinstance(other, Observable) and not (type(other) is int and other == 0):
            other = PauliSum(scalar(other)[None], _Words([Word(0, 0)]))
        if not isinstance(other, PauliSum):
            return super().__add__(other)
        both = self.coefficients, other.coefficients
        return PauliSum(array_module(*both).concatenate(both), _Words(self._words + other._words))

    @mixed_dtypes()
    def _scaled(self, factor: Array) -> Observable:
        xp = array_module(factor, self.coefficients)
        return PauliSum(xp.asarray(factor) * xp.asarray(self.coefficients), _Words(self._words))

    @mixed_dtypes()
    def __matmul__(self, other: Observable) -> Observable:
        if not isinstance(other, PauliSum):
            return super().__matmul__(other)
        if len(self) * len(other) > MAX_PRODUCT_TERMS:
            raise ValueError(
                f"The product of sums of {len(self)} and {len(other)} words has more than "
                f"{MAX_PRODUCT_TERMS} terms. For a variance, call var()."
            )
        products = [a.times(b) for a in self._words for b in other._words]
        xp = array_module(self.coefficients, other.coefficients)
        phases = np.array([phase for phase, _ in products])
        coefficients = xp.outer(self.coefficients, other.coefficients).ravel() * phases
        return PauliSum(coefficients, _Words(word for _, word in products)).simplified()

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        if not self._words:
            return jnp.zeros_like(state)
        result = register.apply_words(self._words, self._weights(state.dtype), state)
        if jnp.iscomplexobj(self.coefficients):
            weights = jnp.asarray(self.coefficients.imag, state.real.dtype)
            result += 1j * register.apply_words(self._words, weights, state)
        return result

    def _norm_bound(self) -> ArrayLike:
        return jnp.abs(self.coefficients).sum()

    def _faults(self) -> list[Fault]:
        merged = self.simplified() if jnp.iscomplexobj(self.coefficients) else self
        xp = array_module(merged.coefficients)
        values, words = xp.asarray(merged.coefficients), merged._words
        limit, given = tolerance(self.coefficients), xp.asarray(self.coefficients)
        # A constant, and terms that cancel, excuse no more than the rounding that they cause.
        rounding = 100 * float(jnp.finfo(jnp.result_type(given)).eps) / limit
        acts = np.array([bool(word.support) for word in words], bool)
        sizes = xp.concatenate([xp.where(acts, abs(values), 0), rounding * abs(given)])
        size = xp.max(xp.where(xp.isfinite(sizes), sizes, 0), initial=0)
        size = xp.where(acts, size, xp.maximum(size, abs(values)))
        # A finite coefficient's share is at most 1.
        errors = xp.where(xp.isfinite(values), abs(values.imag) / xp.where(size > 0, size, 1), 2)

        def describe(index: int, error: float) -> str:
            problem = "is not finite" if error > 1 else "is complex, so the sum is not Hermitian"
            return (
                f"The coefficient of the Pauli word {str(words[index])!r} {problem}. "
                "Give real, finite coefficients."
            )

        return [Fault(errors, limit, describe)]

    def _hermitian_by_form(self) -> bool:
        return not jnp.iscomplexobj(self.coefficients)

    def _faults_as_a_part(self) -> list[Fault]:
        return [finite_fault("A coefficient of a PauliSum", self.coefficients)]

    def _natural_eigenbasis(self, dtype: DTypeLike) -> Eigenbasis | None:
        bases, _ = shared_bases(self._words)
        if len(bases) > 1:
            return None
        wires = self.wires
        rotations = [
            (TO_Z_BASIS[letter], (wire,))
            for wire in wires
            if (letter := bases[0].letter(wire)) != "Z"
        ]
        return Eigenbasis(wires, rotations, lambda bits: self._outcomes(bits, self._weights(dtype)))

    def _outcomes(self, bits: jax.Array, weights: jax.Array) -> jax.Array:
        """The weighted sum of each word's sign, for rows of bits measured on `wires`."""
        wires = self.wires
        acts = np.array([[w.support >> wire & 1 for w in self._words] for wire in wires], np.int32)
        odd = (bits @ acts.reshape(len(wires), len(self))) & 1
        return jnp.sum((1 - 2 * odd) * weights[None], axis=1)
