"""OpenQASM 3's operators and built-in functions, on known values and on traced ones."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._base.arrays import is_traced
from .qasm3_values import (
    BOOL,
    FLOAT,
    INT,
    Type,
    Value,
    checked,
    fitted,
    known,
    number_of,
    real,
    shown,
    truth,
)

_MOST_BITS = 1024
"""No float is larger, and it keeps repeated products small."""

_EXACT = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq}
_COMPARISONS |= {">": operator.gt, ">=": operator.ge, "!=": operator.ne}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}

_REAL_FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "abs")}
_REAL_FUNCTIONS |= {name: name for name in ("arcsin", "arccos", "arctan")}
_REAL_FUNCTIONS |= {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "ln": "log"}
_REAL_FUNCTIONS |= {"floor": "floor", "ceiling": "ceil"}

_NOT_A_POWER = "^ is exclusive or in OpenQASM 3, where version 2 has a power. Write a power as **."


def unary(symbol: str, value: Value) -> Value:
    if symbol == "!":
        return Value(BOOL, int(not truth(value)))
    if symbol == "-":
        return Value(INT if value.type.is_integer else value.type, -number_of(value), value.problem)
    return _wrapped(~_bits(value, "~"), value, "~")


def binary(symbol: str, left: Value, right: Value) -> Value:
    if symbol in _COMPARISONS:
        return _compared(symbol, left, right)
    if symbol in _BITWISE:
        number = _BITWISE[symbol](_bits(left, symbol), _bits(right, symbol))
        problem = left.problem or right.problem or (_NOT_A_POWER if symbol == "^" else None)
        return Value(_common(left.type, right.type), number, problem)
    if symbol in ("<<", ">>"):
        return _shifted(symbol, left, right)
    if left.type.is_integer and right.type.is_integer:
        return _of_integers(symbol, left, right)
    bases = left.type.base, right.type.base
    if symbol == "/" and bases == ("angle", "angle"):
        raise ValueError(
            "an angle divided by an angle is an integer to some readers. Declare both as floats."
        )
    is_angle = "angle" in bases and symbol != "**"
    return Value(Type("angle") if is_angle else FLOAT, _of_reals(symbol, real(left), real(right)))


def function(name: str, arguments: list[Value]) -> Value:
    match name, arguments:
        case _, [one] if name in _REAL_FUNCTIONS:
            number = real(one)
            with np.errstate(all="ignore"):
                found = getattr(jnp if is_traced(number) else np, _REAL_FUNCTIONS[name])(number)
            return Value(FLOAT, found if is_traced(found) else float(found))
        case "mod", [left, right]:
            return binary("%", left, right)
        case "popcount", [one]:
            return Value(INT, (_bits(one, name) % (1 << (one.type.width or 64))).bit_count())
        case (("rotl" | "rotr"), [one, by]):
            width = _width(one, name)
            number, count = _bits(one, name) % (1 << width), _bits(by, name)
            count = (count if name == "rotl" else -count) % width
            return _wrapped(number << count | number >> width - count, one, name)
    raise ValueError(
        f"there is no function {name!r:.80} of {len(arguments)} arguments. Use mod, popcount, "
        f"rotl, rotr, sizeof, {', '.join(_REAL_FUNCTIONS)}."
    )


def _of_reals(symbol: str, left: Any, right: Any) -> Any:
    if symbol in _EXACT:
        return _EXACT[symbol](left, right)
    if symbol == "/":
        return left / right
    if symbol == "%":
        remainder = left % right
        is_plain = (remainder == 0) | ((left < 0) == (right < 0))
        return checked(remainder, is_plain, _sign_of_remainder(left, right))
    if is_traced(left) or is_traced(right):
        return left**right
    if left < 0 and right % 1:
        raise ValueError(f"{left} ** {right} is not real. Angles are real numbers.")
    return math.pow(left, right)


def _of_integers(symbol: str, first: Value, second: Value) -> Value:
    left, right, problem = number_of(first), number_of(second), first.problem or second.problem
    type = _common(first.type, second.type)
    type = type if type.base in ("int", "uint") else INT
    if is_traced(left) or is_traced(right):
        number = _of_reals(symbol, left * 1.0, right * 1.0)
        number = checked(number, left % right == 0, "") if symbol == "/" else number
    elif symbol in _EXACT:
        number = _EXACT[symbol](left, right)
    elif symbol == "**":
        if right < 0:
            return Value(FLOAT, math.pow(real(first), real(second)))
        math.pow(left, right)  # which overflows before an exact power can take long
        number = left**right
    elif symbol == "%":
        number = left % right
        if number and (left < 0) != (right < 0):
            # In a register of `right` qubits, the two remainders pick the same one.
            return Value(INT, number, _sign_of_remainder(left, right), is_only_an_index=True)
    else:
        number = left // right
        if left % right:
            a, b = shown(left), shown(right)
            problem = (
                f"{a}/{b} divides integers, which some readers round down and some do not. "
                f"Write {a}.0/{b}, or {shown(number)}. For a variable, write float(n)/{b}."
            )
            if number < 0:
                raise ValueError(problem)
    if not is_traced(number) and number.bit_length() > _MOST_BITS:
        raise OverflowError
    return Value(type, number if type == INT else fitted(number, type), problem)


def _sign_of_remainder(left: Any, right: Any) -> str:
    return (
        f"readers differ on the sign of {shown(left)} % {shown(right)}. Add a multiple of the "
        "divisor first, so that both numbers have the same sign."
    )


def _common(left: Type, right: Type) -> Type:
    """Two integers of one kind keep it, at the greater width. Any others mix as plain integers."""
    if left.base != right.base:
        return INT
    return Type(left.base, left.width and right.width and max(left.width, right.width))


def _compared(symbol: str, left: Value, right: Value) -> Value:
    numbers = [known(one, "a comparison") for one in (left, right)]
    if not (left.type.is_integer and right.type.is_integer):
        numbers = [real(left), real(right)]
    if "angle" in (left.type.base, right.type.base):
        for number in numbers:
            problem = (
                f"some readers wrap the angle {number} into [0, 2π) before they compare it, and "
                "some do not. Declare it as a float."
            )
            checked(number, 0 <= number < math.tau, problem)
    return Value(BOOL, int(_COMPARISONS[symbol](*numbers)))


def _shifted(symbol: str, value: Value, by: Value) -> Value:
    number, count = _bits(value, symbol), _bits(by, symbol)
    if not 0 <= count <= (value.type.width or 0) + _MOST_BITS:
        raise ValueError(f"cannot shift by {shown(count)} bits. Give a small, positive count.")
    number = number << count if symbol == "<<" else number >> count
    if value.type.width and value.type.base != "int":
        return _wrapped(number, value, symbol)
    return Value(value.type, fitted(number, value.type), value.problem or by.problem)


def _bits(value: Value, symbol: str) -> int:
    if not value.type.is_integer:
        usual = f"{symbol} takes integers or bits, but got a value of type {value.type}."
        raise ValueError(_NOT_A_POWER if symbol == "^" else usual)
    return int(known(value, f"the result of {symbol}"))


def _width(value: Value, symbol: str) -> int:
    if not value.type.width:
        raise ValueError(f"{symbol} needs a number of bits. Declare its operand as in uint[8].")
    return value.type.width


def _wrapped(number: int, like: Value, symbol: str) -> Value:
    """Without the bits past the width of `like`."""
    low, count = like.type.limits[0], 1 << _width(like, symbol)
    return Value(like.type, (number - low) % count + low, like.problem)
