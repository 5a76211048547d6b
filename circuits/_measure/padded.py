"""Outside `jit`, passes Pauli words as padded arrays, so that a new observable compiles nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.regroup import regroup

from .._base.arrays import Array, is_traced, padded, room_for
from .._base.bits import packed
from .._base.checks import Fault, finite_fault
from .._dispatch.plans import PackedPlans, pack_words
from .._kernel.interface import Kernel
from .._state.register import Register
from .measurements import Measurement, Probs, Result, Var, pauli_sum_of
from .observable import Observable
from .pauli_sum import PauliSum

_FEWEST_WORDS = 1024
# Up to here, summing all the probabilities in NumPy takes less than a millisecond.
_MOST_SUMMED_WIRES = 14


class PaddedSum(Observable):
    coefficients: Array
    words: PackedPlans
    wires: tuple[int, ...] = eqx.field(static=True, init=False, default=())

    @classmethod
    def of(
        cls, kernel: Kernel, sums: Sequence[PauliSum], qubits: int, dtype: np.dtype
    ) -> "PaddedSum | None":
        """All their terms, in order, unless the kernel declines them."""
        masks = np.concatenate([one._words.masks(qubits) for one in sums])
        room, terms = room_for(len(masks), _FEWEST_WORDS), np.arange(len(masks))
        if (words := pack_words(kernel, masks.tobytes(), qubits, dtype, room)) is None:
            return None
        given = [x if is_traced(x := one.coefficients) else np.asarray(x).real for one in sums]
        real = np.finfo(dtype).dtype
        if any(map(is_traced, given)):
            return cls(regroup(given, terms, terms, [((room,), real)])[0], words)
        return cls(padded(np.concatenate(given, dtype=real), room), words)

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        return register.apply_words(self.words, jnp.asarray(self.coefficients), state)

    def _norm_bound(self) -> jax.Array:
        return jnp.abs(self.coefficients).sum()

    def _faults(self) -> list[Fault]:
        return [finite_fault("A coefficient of a PauliSum", self.coefficients)]

    def _hermitian_by_form(self) -> bool:
        return True


class Terms(Measurement):
    """The expectation of each term of a sum, or with `summed` of the whole."""

    observable: PaddedSum
    summed: bool = eqx.field(static=True)
    shots: None = eqx.field(static=True, init=False, default=None)

    def _check(self, qubits: int) -> None:
        """Its words were checked before they were planned."""

    def _faults(self) -> list[Fault]:
        return self.observable._faults()

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        terms = register.expect_words(self.observable.words, state) * self.observable.coefficients
        return terms.sum() if self.summed else terms


def _can_pad(observable: Observable | None) -> bool:
    if not isinstance(observable, PauliSum) or observable.coefficients.shape != (len(observable),):
        return False
    if not np.iscomplexobj(observable.coefficients):
        return True
    if is_traced(observable.coefficients):
        return False
    faults = observable._faults() if np.asarray(observable.coefficients).imag.any() else []
    return all(np.all(np.asarray(fault.errors) <= fault.limit) for fault in faults)


def pad_measurements(
    kernel: Kernel, measurements: Sequence[Measurement], qubits: int, dtype: np.dtype
) -> tuple[list[Measurement], Callable[[Sequence[Result]], list[Result]]]:
    """Measurements with less structure, and the function from their results to those wanted."""
    sums, marginals, others = {}, {}, {}
    for place, one in enumerate(measurements):
        exact = one.shots is None
        if exact and (own := pauli_sum_of(one)) is not None and _can_pad(own):
            sums[place] = own
        elif exact and isinstance(one, Probs) and one.wires and qubits <= _MOST_SUMMED_WIRES:
            marginals[place] = one.wires
        elif exact and isinstance(one, Var) and isinstance(own := one.observable, PauliSum):
            terms = PaddedSum.of(kernel, [own], qubits, dtype) if _can_pad(own) else None
            others[place] = one if terms is None else Var(terms)
        else:
            others[place] = one
    terms = PaddedSum.of(kernel, list(sums.values()), qubits, dtype) if sums else None
    if terms is None:
        others, sums = others | {place: measurements[place] for place in sums}, {}
    wanted = [*others.values(), *([] if terms is None else [Terms(terms, len(sums) == 1)])]
    if marginals:
        wanted.append(Probs())

    def unpad(results: Sequence[Result]) -> list[Result]:
        found = dict(zip(others, results, strict=False))
        if sums:
            totals = _totals(cast(jax.Array, results[len(others)]), list(map(len, sums.values())))
            found.update(zip(sums, totals, strict=True))
        for place, wires in marginals.items():
            found[place] = _marginal(cast(jax.Array, results[-1]), wires, qubits)
        return [found[place] for place in range(len(measurements))]

    return wanted, unpad


def _totals(terms: jax.Array, lengths: list[int]) -> list[jax.Array]:
    if len(lengths) == 1:
        return [terms]
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return regroup([terms], np.arange(len(owners)), owners, [((), terms.dtype)] * len(lengths))


def _marginal(probabilities: jax.Array, wires: Sequence[int], qubits: int) -> jax.Array:
    like = (2 ** len(wires),), probabilities.dtype
    return regroup([probabilities], *_outcomes(tuple(wires), qubits), [like])[0]


@functools.lru_cache(maxsize=64)
def _outcomes(wires: tuple[int, ...], qubits: int) -> tuple[np.ndarray, np.ndarray]:
    """Cached, since JAX holds on to those of its last two thousand operations."""
    index = np.arange(2**qubits)
    return index, packed(index, [qubits - 1 - wire for wire in wires])
