"""The things that can be asked of a circuit's final state."""

import abc
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._base.arrays import Array, Numbers, add_up, take
from .._base.bits import packed
from .._base.checks import (
    MOST_DRIFT,
    Fault,
    Wires,
    check_outcome_names,
    check_shape,
    check_wires,
    check_wires_exist,
    norm_fault,
)
from .._base.memory import check_fits
from .._base.pauli_words import distinct
from .._state.register import Register
from .observable import Eigenbasis, Observable, outcome_index, plain_array
from .pauli_sum import PauliSum
from .shots import (
    Shots,
    check_draw_fits,
    check_key,
    check_shots,
    draw_in_basis,
    draw_moments,
    draw_unbiased,
)

MAX_COUNTED_WIRES = 30

Result = jax.Array | tuple[jax.Array, ...]
"""A tuple has an entry for each of a list of shot counts."""


class Measurement(eqx.Module):
    """Exact if `shots` is `None`, and otherwise made from that many random draws."""

    if TYPE_CHECKING:  # mypy would take an abstract variable for a field

        @property
        def shots(self) -> Shots | None: ...

    else:
        shots: eqx.AbstractVar[Shots | None]

    @abc.abstractmethod
    def _check(self, qubits: int) -> None:
        """Raise if it does not suit a circuit of this size."""

    def _faults(self) -> list[Fault]:
        return []

    @property
    def _outcomes(self) -> tuple[str, ...]:
        """Those that it reads, of measurements in mid-circuit."""
        return ()

    def _coherent_wires(self, qubits: int) -> Sequence[int]:
        """The wires on which it may depend on more than the probabilities of 0 and 1."""
        return range(qubits)

    def _placed(self, qubits: int, outcomes: Mapping[str, int]) -> "Measurement":
        """For a register that has more wires than the circuit, and `outcomes` on these."""
        return self

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        raise TypeError(f"{type(self).__name__} has no exact value. Give it shots.")

    def _drawn(self, register: Register, key: jax.Array, state: jax.Array) -> Result:
        raise TypeError(f"{type(self).__name__} cannot be estimated from shots.")

    @property
    def _total_shots(self) -> int:
        return int(np.sum(self.shots or 0))

    def _for_each_count(self, estimate: Callable[..., jax.Array], *draws: jax.Array) -> Result:
        """One estimate, or for a list of shot counts a tuple: one from each share of the draw."""
        if not isinstance(self.shots, tuple):
            return estimate(*draws)
        shares = [jnp.split(draw, np.cumsum(self.shots)[:-1]) for draw in draws]
        return tuple(map(estimate, *shares))


def _check_observable(owner: str, observable: object) -> Observable:
    if not isinstance(observable, Observable):
        raise TypeError(
            f"{owner} got {observable!r}, which is not an observable. Use PauliSum, as in "
            'PauliSum([1.0], ["Z0"]), or Hermitian, Projector or SparseHamiltonian.'
        )
    return observable


class _OfObservable(Measurement):
    observable: Observable
    shots: Shots | None = eqx.field(static=True)

    def __init__(self, observable: Observable, *, shots: int | Sequence[int] | None = None) -> None:
        self.observable = _check_observable(type(self).__name__.lower(), observable)
        self.shots = None if shots is None else check_shots(shots)

    def _check(self, qubits: int) -> None:
        check_wires_exist("The observable", self.observable.wires, qubits)

    def _faults(self) -> list[Fault]:
        return self.observable._faults()

    def _coherent_wires(self, qubits: int) -> Sequence[int]:
        return self.observable._off_diagonal_wires


class Expval(_OfObservable):
    """For `measure`: the expectation value of an observable, as `expval` returns it."""

    __init__ = _OfObservable.__init__

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        return register.mean(state, self.observable._apply(register, state)).real

    def _drawn(self, register: Register, key: jax.Array, state: jax.Array) -> Result:
        values = draw_unbiased(self.observable, register, key, self._total_shots, state)
        return self._for_each_count(jnp.mean, values)


def _slope(value: jax.Array) -> jax.Array:
    """Zero, with all the derivatives of `value`."""
    return value - jax.lax.stop_gradient(value)


class Var(_OfObservable):
    """For `measure`: the variance of an observable, as `var` returns it."""

    __init__ = _OfObservable.__init__

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        image = self.observable._apply(register, state)
        mean = register.mean(state, image).real
        # The norm of the deviation keeps the digits that <A²> - <A>² loses near an eigenstate.
        deviation = image - mean * state
        spread = register.inner(deviation, deviation).real
        if register.is_mixed or not self.observable._hermitian_by_form():
            # This form holds for a mixed state too. It has no slope toward non-Hermitian matrices,
            # so a gradient step keeps a trained matrix Hermitian.
            twice = self.observable._apply(register, deviation) - mean * deviation
            second = register.mean(state, twice).real
            value = jnp.maximum(second, 0) if register.is_mixed else spread
            spread = jax.lax.stop_gradient(value) + _slope(second)
        # The last term gives the derivative of <A²> - <A>² along the state itself.
        return spread - mean**2 * _slope(register.mean(state, state).real)

    def _drawn(self, register: Register, key: jax.Array, state: jax.Array) -> Result:
        moments = draw_moments(self.observable, register, key, self._total_shots, state)
        return self._for_each_count(lambda one, two: jnp.mean(two) - jnp.mean(one) ** 2, *moments)


class _OfOutcomes(Measurement):
    wires: tuple[int, ...] | None = eqx.field(static=True)
    basis: Observable | None
    shots: Shots | None = eqx.field(static=True)
    outcomes: tuple[str, ...] = eqx.field(static=True, default=())

    def __init__(
        self,
        wires: Wires | None = None,
        *,
        basis: Observable | None = None,
        outcomes: str | Sequence[str] = (),
        shots: int | Sequence[int] | None = None,
    ) -> None:
        name = type(self).__name__.lower()
        if isinstance(wires, Observable) or (wires is not None and basis is not None):
            raise TypeError(f"{name} takes either wires, or an observable as basis=. Give one.")
        self.outcomes = check_outcome_names(name, outcomes)
        if self.outcomes and basis is not None:
            raise TypeError(
                f"{name} takes outcomes= beside wires, but not beside basis=. Give one."
            )
        wires = () if wires is None and self.outcomes else wires
        self.wires = None if wires is None else check_wires(name, wires)
        self.basis = None if basis is None else _check_observable(name, basis)
        self.shots = None if shots is None and isinstance(self, Probs) else check_shots(shots)

    def _measured(self, qubits: int) -> Sequence[int]:
        if self.basis is not None:
            return self.basis.wires
        return range(qubits) if self.wires is None else self.wires

    def _check(self, qubits: int) -> None:
        check_wires_exist(type(self).__name__.lower(), self._measured(qubits), qubits)

    def _faults(self) -> list[Fault]:
        return [] if self.basis is None else self.basis._faults()

    @property
    def _outcomes(self) -> tuple[str, ...]:
        return self.outcomes

    def _coherent_wires(self, qubits: int) -> Sequence[int]:
        return () if self.basis is None else self.basis.wires

    def _placed(self, qubits: int, outcomes: Mapping[str, int]) -> Measurement:
        if self.basis is not None:
            return self
        placed = copy.copy(self)
        # An outcome may be on a wire that is measured too, which `__init__` would refuse.
        wires = (*self._measured(qubits), *(outcomes[name] for name in self.outcomes))
        object.__setattr__(placed, "wires", wires)
        return placed

    def _eigenbasis(self, register: Register, dtype: DTypeLike) -> Eigenbasis:
        if self.basis is not None:
            return self.basis._eigenbasis(dtype)
        return Eigenbasis(tuple(self._measured(len(register.wires))), [], outcome_index)

    def _bits(self, register: Register, key: jax.Array, state: jax.Array) -> jax.Array:
        basis = self._eigenbasis(register, state.dtype)
        return draw_in_basis(basis, register, key, self._total_shots, state)


def _histogram(bits: jax.Array) -> jax.Array:
    if bits.shape[1] > MAX_COUNTED_WIRES:
        raise ValueError(
            f"Cannot count outcomes on {bits.shape[1]} wires: the limit is {MAX_COUNTED_WIRES}. "
            "Name fewer wires, or use sample."
        )
    return jnp.bincount(outcome_index(bits), length=2 ** bits.shape[1])


class Probs(_OfOutcomes):
    """For `measure`: the probability of each outcome on `wires`, as `probs` returns it."""

    __init__ = _OfOutcomes.__init__

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        basis = self._eigenbasis(register, state.dtype)
        wires = list(dict.fromkeys(basis.wires))
        found = register.probabilities(wires, basis.rotate(register, state))
        if len(wires) == len(basis.wires):
            return found
        bits = [len(wires) - 1 - wires.index(wire) for wire in basis.wires]
        return add_up(found, packed(np.arange(len(found)), bits), 2 ** len(bits))

    def _drawn(self, register: Register, key: jax.Array, state: jax.Array) -> Result:
        return self._for_each_count(
            lambda bits: _histogram(bits).astype(state.real.dtype) / len(bits),
            self._bits(register, key, state),
        )


class Counts(_OfOutcomes):
    """For `measure`: how often each outcome comes up in `shots` samples, as from `counts`."""

    __init__ = _OfOutcomes.__init__

    def _drawn(self, register: Register, key: jax.Array, state: jax.Array) -> Result:
        return self._for_each_count(_histogram, self._bits(register, key, state))


class Sample(_OfOutcomes):
    """For `measure`: the outcome of each of `shots` samples, as `sample` returns them."""

    __init__ = _OfOutcomes.__init__

    def _drawn(self, register: Register, key: jax.Array, state: jax.Array) -> Result:
        basis = self._eigenbasis(register, state.dtype)
        bits = draw_in_basis(basis, register, key, self._total_shots, state)
        return self._for_each_count(jnp.asarray if self.basis is None else basis.eigenvalues, bits)


def _no_statevector(name: str, remedy: str) -> str:
    return (
        f"{name} needs a statevector, but noise, measurements in mid-circuit or a density matrix "
        f"as the start make this circuit's state mixed. Use {remedy}."
    )


class State(Measurement):
    """For `measure`: the final statevector, as `state` returns it."""

    shots: None = eqx.field(static=True, init=False, default=None)

    def _check(self, qubits: int) -> None:
        """Any circuit has one."""

    def _placed(self, qubits: int, outcomes: Mapping[str, int]) -> Measurement:
        raise ValueError(_no_statevector("state", "density_matrix(circuit, wires)"))

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        # Rounding and a pulse's steps move the norm, and would add up over a user's loop.
        fixed = jax.lax.stop_gradient(state)
        norm = jnp.sqrt(register.inner(fixed, fixed).real)
        return state * jnp.where(abs(norm - 1) > MOST_DRIFT, 1 / norm, 1).astype(state.dtype)


class DensityMatrix(Measurement):
    """For `measure`: the reduced density matrix of `wires`, as `density_matrix` returns it."""

    wires: tuple[int, ...] = eqx.field(static=True)
    shots: None = eqx.field(static=True, init=False, default=None)

    def __init__(self, wires: Wires) -> None:
        self.wires = check_wires("density_matrix", wires)

    def _check(self, qubits: int) -> None:
        check_wires_exist("density_matrix", self.wires, qubits)

    def _coherent_wires(self, qubits: int) -> Sequence[int]:
        return self.wires

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        purpose = f"A density matrix on {len(self.wires)} wires"
        check_fits(2 * len(self.wires), state.dtype, 2, purpose, register.backend.mesh)
        return register.density_matrix(self.wires, state)


class Overlap(Measurement):
    """For `measure`: the inner product `<target|state>` with a flat, normalised statevector."""

    target: Array
    shots: None = eqx.field(static=True, init=False, default=None)

    def __init__(self, target: Numbers) -> None:
        self.target = plain_array(target)

    def _check(self, qubits: int) -> None:
        check_shape("The target of overlap", self.target, (2**qubits,), qubits)

    def _faults(self) -> list[Fault]:
        return [norm_fault("The target of overlap", self.target)]

    def _placed(self, qubits: int, outcomes: Mapping[str, int]) -> Measurement:
        raise ValueError(_no_statevector("overlap", "fidelity(circuit, target)"))

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        return register.inner(jnp.asarray(self.target, state.dtype), state)


def pauli_sum_of(measurement: Measurement) -> PauliSum | None:
    """The sum whose expectation it is, if that has any words."""
    observable = measurement.observable if isinstance(measurement, Expval) else None
    return observable if isinstance(observable, PauliSum) and len(observable) else None


def exact_results(
    register: Register, state: jax.Array, measurements: Sequence[Measurement]
) -> list[jax.Array]:
    """All expectations of Pauli sums share one pass over the state, and so one costate."""
    sums = [pauli_sum_of(measurement) for measurement in measurements]
    words, places = distinct(word for one in sums if one is not None for word in one._words)
    of_words = register.expect_words(words, state) if words else jnp.zeros(0)
    results, start = [], 0
    for measurement, pauli_sum in zip(measurements, sums, strict=True):
        if pauli_sum is None:
            results.append(measurement._exact(register, state))
        else:
            own = take(of_words, np.array(places[start : (start := start + len(pauli_sum))]))
            results.append(jnp.sum(pauli_sum._weights(state.dtype) * own))
    return results


def drawn_results(
    register: Register, state: jax.Array, args: tuple[Sequence[Measurement], jax.Array]
) -> list[Result]:
    measurements, key = args
    if measurements:
        check_key(key)
        check_draw_fits(max(one._total_shots for one in measurements), len(register.wires))
    return [
        measurement._drawn(register, jax.random.fold_in(key, number), state)
        for number, measurement in enumerate(measurements)
    ]
