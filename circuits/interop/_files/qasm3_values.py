"""OpenQASM 3's classical values, and the conversions between their types.

Readers of the language differ on a few things, such as whether `3/2` is 1 or 1.5 in an angle, and
what becomes of a number too large for its type. Those are refused here, so that no guess is made.
"""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..._base.arrays import is_traced

BaseType: TypeAlias = Literal["bool", "bit", "int", "uint", "float", "angle"]

_MACHINE_WIDTH = 64
_NEGLIGIBLE_ROUNDING = 1e-5


class NotKnown(ValueError):
    """A value is needed that does not exist until the circuit runs, or that is not evaluated."""


class Type(NamedTuple):
    base: BaseType
    width: int | None = None
    shape: tuple[int, ...] = ()
    """That of an array."""

    @property
    def is_integer(self) -> bool:
        return self.base not in ("float", "angle")

    @property
    def limits(self) -> tuple[int, int]:
        """The least integer that it holds, and one past the greatest."""
        count = 1 << (self.width or _MACHINE_WIDTH)
        return (-count // 2, count // 2) if self.base == "int" else (0, count)

    def __str__(self) -> str:
        scalar = f"{self.base}[{self.width}]" if self.width and self.base != "bool" else self.base
        return f"array[{scalar}, {', '.join(map(str, self.shape))}]" if self.shape else scalar


BOOL, BIT, INT, FLOAT = Type("bool", 1), Type("bit", 1), Type("int"), Type("float")


class Value(NamedTuple):
    type: Type
    data: Any
    """A Python number or a tracer. For an array, a tuple of values. `None` if it is not known."""
    problem: str | None = None
    """Why it is not known. Or, of an integer, why readers differ on it as a real number."""
    is_only_an_index: bool = False
    """Whether they also differ on it as an integer, though not on the qubit that it picks."""
    is_constant: bool = False


def unknown(problem: str, type: Type = FLOAT) -> Value:
    return Value(type, None, problem)


def number_of(value: Value) -> Any:
    """The one number that it holds."""
    if value.type.shape:
        raise ValueError(f"expected one number, but got an {value.type}. Give an index.")
    if value.is_only_an_index:
        raise ValueError(value.problem)
    return value.data


def real(value: Value) -> Any:
    if value.problem:
        raise ValueError(value.problem)
    number = number_of(value)
    if is_traced(number):
        return number
    if not math.isfinite(number):
        raise ValueError(f"an angle is {number}. Angles must be finite.")
    return float(number)


def known(value: Value, purpose: str) -> Any:
    number = number_of(value)
    if is_traced(number):
        raise ValueError(
            f"{purpose} depends on a traced input, but must be known when the program is read. "
            "Pass that input as a plain number, in a dict."
        )
    return number


def truth(value: Value) -> bool:
    return bool(known(value, "a condition"))


def checked(number: Any, is_fine: Any, problem: str) -> Any:
    """Raises unless `is_fine`. Where that is traced, the number and its derivative become NaN."""
    if is_traced(is_fine):
        return number * jnp.where(is_fine, 1.0, jnp.nan)
    if not is_fine:
        raise ValueError(problem)
    return number


def shown(number: Any) -> str:
    if is_traced(number):
        return "a traced value"
    is_long = isinstance(number, int) and number.bit_length() > 100
    return f"a number of {number.bit_length()} bits" if is_long else str(number)


def converted(value: Value, to: Type) -> Value:
    """As it is stored in a variable. A number that this would change is refused."""
    if value.type.shape != to.shape:
        raise ValueError(f"cannot store a value of type {value.type} as {to}. Match their sizes.")
    if to.shape:
        inner = to._replace(shape=to.shape[1:])
        return Value(to, tuple(converted(one, inner) for one in value.data))
    if to.base == "bool":
        number = number_of(value)
        return Value(to, (number != 0) * 1.0 if is_traced(number) else int(number != 0))
    if not to.is_integer:
        return Value(to, _within_precision(real(value), to))
    if to.base == value.type.base == "bit" and to.width != value.type.width:
        raise ValueError(f"cannot store {value.type.width} bits as {to}. Match their sizes.")
    return Value(to, fitted(number_of(value), to))


def cast(value: Value, to: Type) -> Value:
    """As in `int(x)`, which drops a fraction, or `int[4](bits)`, which reads a sign bit."""
    if to.base in ("int", "uint") and value.type.base == "float":
        number = real(value)
        value = Value(INT, jnp.trunc(number) if is_traced(number) else math.trunc(number))
    elif to.is_integer and value.type.base == "angle" and to.base != "bool":
        raise ValueError(f"an angle is read as a real number, so it cannot be cast to {to}.")
    elif to.base == "angle" and value.type.base == "bit":
        raise ValueError("an angle is read as a real number, so bits cannot be cast to one.")
    elif to.base != "bool" and to.is_integer and to.width and to.width == value.type.width:
        low, high = to.limits
        return Value(to, (known(value, "a cast of bits") - low) % (high - low) + low)
    return converted(value, to)


def fitted(number: Any, to: Type) -> Any:
    """An integer that the type holds."""
    low, high = to.limits
    if is_traced(number):
        is_inside = (number >= max(low, -1e30) * 1.0) & (number < min(high, 1e30) * 1.0)
        return checked(number, is_inside & (number % 1 == 0), "")
    if not low <= number < high:
        raise ValueError(
            f"{shown(number)} does not fit the type {to}, and readers differ on what it becomes. "
            f"Give a value from {shown(low)} to {shown(high - 1)}, or use a wider type."
        )
    if number % 1:
        raise ValueError(f"got {number} for an integer. Give a whole number, or use a float.")
    return int(number)


def _within_precision(number: Any, to: Type) -> Any:
    """Reals are kept in full, which is right only if the type would not round them by much."""
    library = jnp if is_traced(number) else np
    if to.base == "angle" and to.width and to.width < 19:
        step = math.tau / 2**to.width
        rounded = library.round(number / step) * step
    elif to.base == "float" and to.width and to.width < 32:
        with np.errstate(over="ignore"):
            rounded = library.asarray(number).astype(np.float16).astype(library.result_type(number))
    else:
        return number
    problem = f"{to} would round {shown(number)}, and not all readers do. Use a wider type."
    return checked(number, abs(rounded - number) <= _NEGLIGIBLE_ROUNDING, problem)
