"""Entropy, purity and fidelity, of pure states and of mixed ones."""

import abc
from collections.abc import Mapping, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from .._base.arrays import Array, Numbers
from .._base.checks import (
    Fault,
    Wires,
    check_state_shape,
    check_wires,
    check_wires_exist,
    state_faults,
)
from .._base.spectral import rank, root_fidelity, shared_rank, von_neumann_entropy
from .._state.register import Register
from .measurements import DensityMatrix, Measurement
from .observable import plain_array


class Spectral(Measurement):
    """It depends on eigenvalues, and can be infinitely steep where one of those is zero."""

    @abc.abstractmethod
    def _is_steep(self, register: Register, state: jax.Array) -> jax.Array:
        """Whether its derivative is infinite in the directions that raise the state's rank."""


class _OfSubsystem(Measurement):
    wires: tuple[int, ...] | None = eqx.field(static=True)
    shots: None = eqx.field(static=True, init=False, default=None)

    def __init__(self, wires: Wires | None = None) -> None:
        self.wires = None if wires is None else check_wires(type(self).__name__.lower(), wires)

    def _check(self, qubits: int) -> None:
        check_wires_exist(type(self).__name__.lower(), self.wires or (), qubits)

    def _coherent_wires(self, qubits: int) -> Sequence[int]:
        return range(qubits) if self.wires is None else self.wires

    def _placed(self, qubits: int, outcomes: Mapping[str, int]) -> Self:
        return type(self)(self._coherent_wires(qubits))

    def _reduced(self, register: Register, state: jax.Array) -> jax.Array:
        """The two sides of a pure state have the same spectrum, so this takes the smaller."""
        wires = self._coherent_wires(len(register.wires))
        if not register.is_mixed and 2 * len(wires) > len(register.wires):
            wires = [wire for wire in register.wires if wire not in wires]
        return DensityMatrix(wires)._exact(register, state)


class Entropy(_OfSubsystem, Spectral):
    """For `measure`: the von Neumann entropy of `wires`, as `entropy` returns it."""

    __init__ = _OfSubsystem.__init__

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        return von_neumann_entropy(self._reduced(register, state))

    def _is_steep(self, register: Register, state: jax.Array) -> jax.Array:
        return rank(matrix := self._reduced(register, state)) < len(matrix)


class Purity(_OfSubsystem):
    """For `measure`: the purity of `wires`, as `purity` returns it."""

    __init__ = _OfSubsystem.__init__

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        matrix = self._reduced(register, state)
        return jnp.sum(matrix.real**2 + matrix.imag**2)


class Fidelity(Spectral):
    """For `measure`: the fidelity with a statevector or a density matrix, as from `fidelity`."""

    target: Array
    shots: None = eqx.field(static=True, init=False, default=None)

    def __init__(self, target: Numbers) -> None:
        self.target = plain_array(target)

    def _check(self, qubits: int) -> None:
        check_state_shape("The target of fidelity", self.target, qubits)

    def _faults(self) -> list[Fault]:
        return state_faults("The target of fidelity", self.target)

    @property
    def _wires(self) -> range:
        return range(len(self.target).bit_length() - 1)

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        target, wires = jnp.asarray(self.target, state.dtype), self._wires
        if target.ndim == 1:
            return register.mean(state, register.project(target, wires, state)).real
        if len(register.wires) == len(wires):
            return register.mean(state, register.apply_matrix(target, wires, state)).real
        return root_fidelity(register.density_matrix(wires, state), target) ** 2

    def _is_steep(self, register: Register, state: jax.Array) -> jax.Array:
        if self.target.ndim == 1:
            return jnp.array(False)
        target = jnp.asarray(self.target, state.dtype)
        return shared_rank(register.density_matrix(self._wires, state), target) < rank(target)


class IsSteep(Measurement):
    measurement: Spectral
    shots: None = eqx.field(static=True, init=False, default=None)

    def _check(self, qubits: int) -> None:
        """Its measurement has been checked."""

    def _exact(self, register: Register, state: jax.Array) -> jax.Array:
        return self.measurement._is_steep(register, state)
