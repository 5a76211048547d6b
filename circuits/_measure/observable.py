"""What every observable can do, and their sums, products and multiples."""

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._base.arrays import Array, Numbers, as_own_array, mixed_dtypes
from .._base.checks import Fault, array_module, finite_fault, tolerance
from .._dispatch.backend import Backend
from .._state.register import Register

MAX_DIAGONALISED_WIRES = 10


class Eigenbasis(NamedTuple):
    wires: tuple[int, ...]
    rotations: Sequence[tuple[Array, tuple[int, ...]]]
    """Matrices, with their wires, that take the eigenbasis to the computational one."""
    eigenvalues: Callable[[jax.Array], jax.Array]
    """From rows of bits, with a column for each of `wires`."""

    def rotate(self, register: Register, state: jax.Array) -> jax.Array:
        for matrix, wires in self.rotations:
            state = register.rotate(jnp.asarray(matrix), wires, state)
        return state


def outcome_index(bits: jax.Array) -> jax.Array:
    """Each row of bits as a number."""
    return jnp.sum(bits << jnp.arange(bits.shape[1], dtype=bits.dtype)[None, ::-1], axis=1)


class Observable(eqx.Module):
    """A Hermitian operator. Combine them with `+`, `-` and `@`, and scale them with `*` and `/`."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to `__rmul__`

    if TYPE_CHECKING:  # mypy would take an abstract variable for a field

        @property
        def wires(self) -> tuple[int, ...]: ...

    else:
        wires: eqx.AbstractVar[tuple[int, ...]]

    @abc.abstractmethod
    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        """This operator on a state."""

    @abc.abstractmethod
    def _faults(self) -> list[Fault]:
        """The checks that it is Hermitian."""

    @property
    def _off_diagonal_wires(self) -> Sequence[int]:
        """The wires that it may flip."""
        return self.wires

    def _hermitian_by_form(self) -> bool:
        """Whether it is Hermitian whatever values its leaves take."""
        return False

    def _faults_as_a_part(self) -> list[Fault]:
        """The checks that stay when it is part of a whole which is itself checked."""
        return self._faults()

    def _size(self) -> Array:
        """The scale of its entries, before any of its terms cancel."""
        xp = array_module(*jax.tree.leaves(self))
        numbers = [leaf for leaf in jax.tree.leaves(self) if eqx.is_inexact_array(leaf)]
        return xp.max(abs(xp.asarray(numbers[0])), initial=0) if numbers else np.ones(())

    @abc.abstractmethod
    def _norm_bound(self) -> ArrayLike:
        """No eigenvalue is larger than this."""

    def _natural_eigenbasis(self, dtype: DTypeLike) -> Eigenbasis | None:
        """An eigenbasis known without building the whole matrix."""
        return None

    def _eigenbasis(self, dtype: DTypeLike) -> Eigenbasis:
        if (basis := self._natural_eigenbasis(dtype)) is not None:
            return basis
        if len(self.wires) > MAX_DIAGONALISED_WIRES:
            raise ValueError(
                f"This {type(self).__name__} acts on {len(self.wires)} wires, and an eigenbasis is "
                f"only found for up to {MAX_DIAGONALISED_WIRES}. Measure it exactly, with no shots "
                "or basis, or write it as a PauliSum."
            )
        apply = functools.partial(self._apply, Register(self.wires, Backend()))
        matrix = jax.vmap(apply, out_axes=1)(jnp.eye(2 ** len(self.wires), dtype=dtype))
        values, vectors = jnp.linalg.eigh(matrix)
        return Eigenbasis(
            self.wires, [(vectors.conj().T, self.wires)], lambda bits: values[outcome_index(bits)]
        )

    def _scaled(self, factor: Array) -> "Observable":
        return Scaled(factor, self)

    def __add__(self, other: "Observable | ArrayLike") -> "Observable":
        if isinstance(other, Observable):
            return Sum((*_terms(self), *_terms(other)))
        return (
            self if type(other) is int and other == 0 else self + Scaled(scalar(other), Product(()))
        )

    def __radd__(self, other: "Observable | ArrayLike") -> "Observable":
        return self + other

    def __sub__(self, other: "Observable | ArrayLike") -> "Observable":
        return self + (-other if isinstance(other, Observable) else -scalar(other))

    def __rsub__(self, other: "Observable | ArrayLike") -> "Observable":
        return -self + other

    def __neg__(self) -> "Observable":
        return self * -1

    def __mul__(self, factor: "Observable | ArrayLike") -> "Observable":
        return self @ factor if isinstance(factor, Observable) else self._scaled(scalar(factor))

    def __rmul__(self, factor: "Observable | ArrayLike") -> "Observable":
        return self * factor

    def __truediv__(self, divisor: ArrayLike) -> "Observable":
        return self * (1 / scalar(divisor))

    def __matmul__(self, other: "Observable") -> "Observable":
        if not isinstance(other, Observable):
            return NotImplemented
        return Product((self, other))


def plain_array(value: Numbers) -> Array:
    """An observable's numbers. They take the precision of the circuit that they measure."""
    array = as_own_array(value)
    return array if isinstance(array, jax.Array) else np.asarray(array)


def scalar(value: Numbers) -> Array:
    array = plain_array(value)
    if array.shape != ():
        raise ValueError(
            f"An observable cannot be combined with an array of shape {array.shape}. Use a "
            "single number, or wrap a matrix in Hermitian."
        )
    return array


def _terms(observable: Observable) -> tuple[Observable, ...]:
    return observable.terms if isinstance(observable, Sum) else (observable,)


def _union(observables: Sequence[Observable]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(wire for one in observables for wire in one.wires))


@mixed_dtypes()
def probe_hermitian(observable: Observable, name: str) -> Fault:
    """Compare the operator with its adjoint on one fixed random vector."""
    leaves = [leaf for leaf in jax.tree.leaves(observable) if eqx.is_inexact_array(leaf)]
    register = Register(observable.wires or (0,), Backend())
    angles = jax.random.uniform(jax.random.key(0), (2 ** len(register.wires),), maxval=7)
    probe = jnp.exp(1j * angles)
    image, transpose = jax.vjp(functools.partial(observable._apply, register), probe)
    difference = jnp.max(abs(image - transpose(probe.conj())[0].conj()))
    # A product may cancel to nothing but rounding, so its factors' sizes count too.
    scale = jnp.maximum(jnp.max(abs(image)), observable._size())
    return Fault(
        difference / jnp.where(scale == 0, 1, scale),
        tolerance(*leaves),
        lambda _, error: (
            f"{name} is not Hermitian: it differs from its adjoint by {error:.2g} of its size. "
            "Use (A + A†) / 2, which for a product is (A @ B + B @ A) / 2."
        ),
    )


class _Composite(Observable):
    @property
    @abc.abstractmethod
    def parts(self) -> Sequence[Observable]: ...

    @property
    def wires(self) -> tuple[int, ...]:
        return _union(self.parts)

    def _hermitian_if_parts_are(self) -> bool:
        return not any(map(_is_in_doubt, self.parts))

    def _faults(self) -> list[Fault]:
        if self._hermitian_if_parts_are():
            return self._faults_as_a_part()
        probe = probe_hermitian(_part_in_doubt(self), "This combination of observables")
        return [*self._faults_as_a_part(), probe]

    def _faults_as_a_part(self) -> list[Fault]:
        return [fault for part in self.parts for fault in part._faults_as_a_part()]


def _is_in_doubt(observable: Observable) -> bool:
    """Whether it may fail to be Hermitian though each of its matrices is."""
    if isinstance(observable, _Composite):
        return not observable._hermitian_if_parts_are()
    return jnp.iscomplexobj(getattr(observable, "coefficients", 0.0))


def _part_in_doubt(observable: Observable) -> Observable:
    """Less its Hermitian terms, whose size would hide a fault in the others."""
    if isinstance(observable, Sum):
        return Sum(tuple(map(_part_in_doubt, filter(_is_in_doubt, observable.terms))))
    if isinstance(observable, Scaled) and not jnp.iscomplexobj(observable.factor):
        return Scaled(observable.factor, _part_in_doubt(observable.operand))
    return observable


class Sum(_Composite):
    terms: tuple[Observable, ...]

    @property
    def parts(self) -> Sequence[Observable]:
        return self.terms

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, (term._apply(register, state) for term in self.terms))

    def _size(self) -> Array:
        return functools.reduce(operator.add, [term._size() for term in self.terms])

    def _norm_bound(self) -> ArrayLike:
        return functools.reduce(jnp.add, [term._norm_bound() for term in self.terms])

    def _natural_eigenbasis(self, dtype: DTypeLike) -> Eigenbasis | None:
        return _side_by_side(self, jnp.add, 0, dtype)


class Product(_Composite):
    """With no factors, the identity."""

    factors: tuple[Observable, ...]

    @property
    def parts(self) -> Sequence[Observable]:
        return self.factors

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        for factor in reversed(self.factors):
            state = factor._apply(register, state)
        return state

    def _size(self) -> Array:
        return functools.reduce(
            operator.mul, [np.ones(()), *(factor._size() for factor in self.factors)]
        )

    def _norm_bound(self) -> ArrayLike:
        return functools.reduce(jnp.multiply, [1.0, *(one._norm_bound() for one in self.factors)])

    def _hermitian_if_parts_are(self) -> bool:
        return _are_apart(self) and super()._hermitian_if_parts_are()

    def _natural_eigenbasis(self, dtype: DTypeLike) -> Eigenbasis | None:
        return _side_by_side(self, jnp.multiply, 1, dtype)


class Scaled(_Composite):
    factor: Array
    operand: Observable

    @property
    def parts(self) -> Sequence[Observable]:
        return (self.operand,)

    def _apply(self, register: Register, state: jax.Array) -> jax.Array:
        return jnp.asarray(self.factor, state.dtype) * self.operand._apply(register, state)

    def _size(self) -> Array:
        return array_module(self.factor).abs(self.factor) * self.operand._size()

    def _norm_bound(self) -> ArrayLike:
        return jnp.abs(self.factor) * self.operand._norm_bound()

    def _faults_as_a_part(self) -> list[Fault]:
        return [
            finite_fault("The factor of an observable", self.factor),
            *super()._faults_as_a_part(),
        ]

    def _hermitian_if_parts_are(self) -> bool:
        return not jnp.iscomplexobj(self.factor) and super()._hermitian_if_parts_are()

    def _natural_eigenbasis(self, dtype: DTypeLike) -> Eigenbasis | None:
        factor = jnp.asarray(self.factor, dtype).real
        return _side_by_side(self, jnp.multiply, factor, dtype)


def _are_apart(composite: _Composite) -> bool:
    return sum(len(part.wires) for part in composite.parts) == len(composite.wires)


def _side_by_side(
    composite: _Composite, combine: Callable[..., jax.Array], start: ArrayLike, dtype: DTypeLike
) -> Eigenbasis | None:
    """Hermitian parts on separate wires share the product of their eigenbases."""
    if not (_are_apart(composite) and composite._hermitian_if_parts_are()):
        return None
    bases = [part._eigenbasis(dtype) for part in composite.parts]
    wires = tuple(wire for basis in bases for wire in basis.wires)

    def eigenvalues(bits: jax.Array) -> jax.Array:
        total, column = jnp.full(len(bits), start, jnp.finfo(dtype).dtype), 0
        for basis in bases:
            own = bits[:, column : (column := column + len(basis.wires))]
            total = combine(total, basis.eigenvalues(own))
        return total

    return Eigenbasis(wires, [turn for basis in bases for turn in basis.rotations], eigenvalues)
