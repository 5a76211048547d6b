"""The operations that act on each entry by itself."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .code import Code, Scalar, c_type, constant
from .graph import Untranslatable

_BOOL = np.dtype(bool)
_REAL_FUNCTIONS = {
    **{
        name: name
        for name in ["atan2", "cbrt", "ceil", "exp2", "floor", "fma", "log2", "tan", "tanh"]
    },
    "abs": "fabs",
    "exponential_minus_one": "expm1",
    "is_finite": "isfinite",
    "log_plus_one": "log1p",
    "power": "pow",
    "remainder": "fmod",
    "round_nearest_afz": "round",
    "round_nearest_even": "rint",
}
_INEXACT = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "exponential": "exp({})",
    "log": "log({})",
    "sqrt": "sqrt({})",
    "sine": "sin({})",
    "cosine": "cos({})",
}
_EXTREMES = {"maximum": "maximum({}, {})", "minimum": "minimum({}, {})"}
_BITWISE = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", **_EXTREMES}
_INTEGER = {
    **_BITWISE,
    # Signed overflow is undefined in C++, and wraps around in XLA.
    "add": "bits({}) + bits({})",
    "subtract": "bits({}) - bits({})",
    "multiply": "bits({}) * bits({})",
    "negate": "0 - bits({})",
    "abs": "{0} < 0 ? 0 - bits({0}) : bits({0})",
    "not": "~{}",
    "sign": "({0} > 0) - ({0} < 0)",
    "divide": "quotient({}, {})",
    "remainder": "remainder_of({}, {})",
    "count_leading_zeros": "leading_zeros({})",
    "popcnt": "ones({})",
    **{
        f"shift_{way}": f"shift_{way}({{}}, {{}})"
        for way in ("left", "right_logical", "right_arithmetic")
    },
}
_FORMS = {
    "b": {**_BITWISE, "not": "!{}", "add": "{} | {}", "multiply": "{} & {}"},
    "i": _INTEGER,
    "u": _INTEGER,
    "f": {
        **_INEXACT,
        **_EXTREMES,
        **{name: function + "({all})" for name, function in _REAL_FUNCTIONS.items()},
        "rsqrt": "1 / sqrt({})",
        "logistic": "1 / (1 + exp(-{}))",
        "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
        "real": "{}",
        "imag": "0",
        "complex": "complex_of({}, {})",
    },
    "c": {**_INEXACT, "abs": "hypot({0}.re, {0}.im)", "real": "{}.re", "imag": "{}.im"},
}
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}
_NEUTRAL = {"add": 0, "multiply": 1, "or": 0}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


def apply(code: Code, name: str, dtype: np.dtype, *operands: Scalar) -> Scalar:
    """The operation that StableHLO calls `name`, whose result has the `dtype`."""
    if name in _SPECIAL:
        return _SPECIAL[name](code, dtype, *operands)
    if (form := _FORMS[operands[0].dtype.kind].get(name)) is None:
        raise Untranslatable(f"has the operation {name} on {operands[0].dtype}")
    if name in _FOLDS and all(x.value is not None for x in operands):
        with np.errstate(all="ignore"):
            return constant(_FOLDS[name](*(x.value for x in operands)), dtype)
    neutral = True if name == "and" and dtype.kind == "b" else _NEUTRAL.get(name)
    if neutral is not None and dtype.kind != "c":
        for x, other in operands, operands[::-1]:
            if x.value == neutral:
                return other
    return code.let(dtype, form.replace("{all}", ", ".join(["{}"] * len(operands))), *operands)


def compare(code: Code, direction: str, a: Scalar, b: Scalar, is_total: bool = False) -> Scalar:
    """In the total order of floats, NaN and the two zeros have places of their own."""
    if is_total and a.dtype.kind == "f":
        return code.let(_BOOL, f"rank({{}}) {_COMPARISONS[direction]} rank({{}})", a, b)
    if a.dtype.kind == "c" and direction not in ("EQ", "NE"):
        raise Untranslatable("orders complex numbers")
    if a.value is not None and b.value is not None:
        return constant(getattr(operator, direction.lower())(a.value, b.value), _BOOL)
    return code.let(_BOOL, f"{{}} {_COMPARISONS[direction]} {{}}", a, b)


def _select(code: Code, dtype: np.dtype, flag: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if flag.value is not None or a.text == b.text:
        return a if flag.value else b
    return code.let(dtype, "{} ? {} : {}", flag, a, b)


def _clamp(code: Code, dtype: np.dtype, low: Scalar, x: Scalar, high: Scalar) -> Scalar:
    return apply(code, "minimum", dtype, apply(code, "maximum", dtype, x, low), high)


def _convert(code: Code, dtype: np.dtype, x: Scalar) -> Scalar:
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return compare(code, "NE", x, constant(0, x.dtype))
    if dtype.kind == "c":
        real = np.finfo(dtype).dtype
        parts = _parts(code, x) if x.dtype.kind == "c" else (x, constant(0, real))
        return apply(code, "complex", dtype, *(_convert(code, real, part) for part in parts))
    if x.dtype.kind == "c":
        return _convert(code, dtype, _parts(code, x)[0])
    if x.dtype.kind == "f" and dtype.kind != "f":
        ends = (constant(end, dtype) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        return code.let(dtype, "saturated({}, {}, {})", x, *ends)
    if x.value is not None:
        with np.errstate(all="ignore"):
            return constant(x.value.astype(dtype), dtype)
    return code.let(dtype, "{}({})", c_type(dtype), x)


def _parts(code: Code, z: Scalar) -> tuple[Scalar, Scalar]:
    real = np.finfo(z.dtype).dtype
    return apply(code, "real", real, z), apply(code, "imag", real, z)


def _bitcast(code: Code, dtype: np.dtype, x: Scalar) -> Scalar:
    return code.let(dtype, "bit_cast<{}>({})", c_type(dtype), x)


_SPECIAL: dict[str, Callable[..., Scalar]] = {
    "select": _select,
    "clamp": _clamp,
    "convert": _convert,
    "bitcast_convert": _bitcast,
}
NAMES = frozenset(_SPECIAL).union(*_FORMS.values())
