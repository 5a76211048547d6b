"""Lines of C++ on scalars. A repeated expression is computed once, and an unused one not at all."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

INDEX = np.dtype(np.int32)


def c_type(dtype: np.dtype) -> str:
    """As prelude.h names it."""
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


class Scalar:
    """A C++ expression. Its operators are for indices, and mix with Python's integers."""

    __slots__ = "dtype", "text", "uses", "value"

    def __init__(
        self, text: str, dtype: np.dtype, uses: tuple[str, ...] = (), value: Any = None
    ) -> None:
        self.text, self.dtype, self.uses = text, dtype, uses
        self.value = value
        """If it is a constant."""

    def __str__(self) -> str:
        return self.text

    def _with(self, form: str, other: "Index") -> "Scalar":
        return Scalar(form.format(self, other), INDEX, names_in([self, other]))

    def __add__(self, other: "Index") -> "Scalar":
        return self if other == 0 else self._with("({} + {})", other)

    __radd__ = __add__

    def __rsub__(self, other: int) -> "Scalar":
        return self._with("({1} - {0})", other)

    def __mul__(self, other: int) -> "Scalar":
        return self if other == 1 else self._with("({} * {})", other)

    def __divmod__(self, other: int) -> "tuple[Scalar, Scalar]":
        return self._with("({} / {})", other), self._with("({} % {})", other)


Index = int | Scalar


def names_in(parts: Iterable[object]) -> tuple[str, ...]:
    return tuple(name for part in parts if isinstance(part, Scalar) for name in part.uses)


def constant(value: Any, dtype: np.dtype) -> Scalar:
    value = dtype.type(value)
    return Scalar(_literal(value, dtype), dtype, (), value)


def as_scalar(index: Index) -> Scalar:
    return index if isinstance(index, Scalar) else constant(index, INDEX)


def _literal(value: Any, dtype: np.dtype) -> str:
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind == "c":
        parts = (_literal(part, part.dtype) for part in (value.real, value.imag))
        return f"{c_type(dtype)}{{{', '.join(parts)}}}"
    if dtype == INDEX and value >= 0:
        return str(value)
    if dtype.kind in "iu":
        return f"{c_type(dtype)}({int(value) % 2**64}ull)"
    if math.isfinite(value):
        return f"({float(value).hex()}{'f' * (dtype.itemsize == 4)})"
    sign, word = "-" * bool(np.signbit(value)), "NAN" if np.isnan(value) else "INFINITY"
    return f"({sign}{c_type(dtype)}({word}))"


class _Line(NamedTuple):
    text: str
    defines: str | None
    """With `None`, the line is always kept."""
    uses: Sequence[str]


class Code:
    def __init__(self) -> None:
        self.lines: list[_Line] = []
        self.length = 0
        """In real operations, used or not."""
        self._scopes: list[dict[str, Scalar]] = [{}]
        self._numbers = itertools.count()
        self._epoch = 0
        """Memory does not change within one."""

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, form: str, *parts: object, defines: str | None = None) -> None:
        self.lines.append(_Line(form.format(*parts), defines, names_in(parts)))
        self._epoch += 1

    def let(self, dtype: np.dtype, form: str, *parts: object, pure: bool = True) -> Scalar:
        """An expression is not `pure` if it reads memory that is written to."""
        return self._defined("const {} {} = {};", dtype, form.format(*parts), parts, pure)

    def array(self, dtype: np.dtype, entries: Sequence[Scalar]) -> Scalar:
        is_table = all(x.value is not None for x in entries)
        form = "static " * is_table + "const {} {}[] = {{{}}};"
        return self._defined(form, dtype, ", ".join(map(str, entries)) + ",", entries, True)

    def _defined(
        self, form: str, dtype: np.dtype, text: str, parts: Iterable[object], pure: bool
    ) -> Scalar:
        key = dtype.char + text if pure else f"{self._epoch} {text}"
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        name = self.name("s")
        self.lines.append(_Line(form.format(c_type(dtype), name, text), name, names_in(parts)))
        self.length += 4 if dtype.kind == "c" else 1
        self._scopes[-1][key] = found = Scalar(name, dtype, (name,))
        return found

    def variable(self, dtype: np.dtype, start: Scalar | None = None) -> Scalar:
        """It may be assigned only at the end of a scope, or expressions of it would be stale."""
        name = self.name("v")
        form = "{} {};" if start is None else "{} {} = {};"
        self.line(form, c_type(dtype), name, start, defines=name)
        return Scalar(name, dtype, (name,))

    def assign(self, pairs: Iterable[tuple[Scalar, Scalar]]) -> None:
        """Each variable takes its value, as if all at once."""
        moves = [(variable, x) for variable, x in pairs if variable.text != x.text]
        changed = {variable.text for variable, _ in moves}
        values = [x if changed.isdisjoint(x.uses) else self.let(x.dtype, "{}", x) for _, x in moves]
        for (variable, _), x in zip(moves, values, strict=True):
            self.line("{} = {};", variable.text, x, defines=variable.text)

    @contextlib.contextmanager
    def scope(self, header: str, *parts: object) -> Iterator[None]:
        self.line(header + " {{", *parts)
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}}")

    @contextlib.contextmanager
    def counting(self, stop: Index, start: int = 0) -> Iterator[Scalar]:
        name = self.name("k")
        with self.scope("ROLLED for (int {0} = {1}; {0} < {2}; ++{0})", name, start, stop):
            yield Scalar(name, INDEX)

    def needed_lines(self) -> list[str]:
        sources = collections.defaultdict[str | None, list[str]](list)
        for line in self.lines:
            sources[line.defines] += line.uses
        needed: set[str | None] = set()
        pending: list[str | None] = [None]
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += sources[name]
        return [line.text for line in self.lines if line.defines in needed]
