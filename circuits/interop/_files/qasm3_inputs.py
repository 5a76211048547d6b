"""The values that a user gives for an OpenQASM 3 program's `input` declarations."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ..._base.arrays import Numbers, is_traced
from ..._base.checks import check_angles
from .qasm3_values import BIT, BOOL, FLOAT, INT, Type, Value, converted

Inputs: TypeAlias = Numbers | Mapping[str, Numbers | str] | None


class GivenInputs:
    """Hands out each value when its declaration is reached, since a constant may set its size."""

    def __init__(self, names: list[str], given: Inputs, program: str) -> None:
        self._names, self._program, self._taken = names, program, 0
        self._by_name = given if isinstance(given, Mapping) else None
        self._flat: list[Value] = []
        if isinstance(given, Mapping):
            self._got = f"values for {list(given)!s:.400}"
            fits = set(given) == set(names)
        else:
            shape, self._flat = _numbers("parameters", [] if given is None else given)
            self._got = "none" if given is None else f"values of shape {shape}"
            fits = len(shape) == 1 and len(self._flat) >= len(names)
        if not fits:
            raise ValueError(f"{program} has {self._mismatch()}")

    def take(self, name: str, type: Type) -> Value:
        shape: tuple[int, ...] = ()
        if self._by_name is None:
            start, self._taken = self._taken, self._taken + math.prod(type.shape)
            if self._taken > len(self._flat):
                raise ValueError(f"it has {self._mismatch()}")
            numbers = self._flat[start : self._taken]
        elif isinstance(given := self._by_name[name], str) and type.base == "bit":
            if not re.fullmatch("[01]++", given):
                raise ValueError(f"the input {name} got {given!r:.80}. Give ones and zeros.")
            numbers = [Value(Type("bit", len(given)), int(given, 2))]
        else:
            shape, numbers = _numbers(f"The input {name}", given)
        try:
            if self._by_name is not None and shape != type.shape:
                raise ValueError(f"got shape {shape}. Pass parameters= with shape {type.shape}.")
            return _nested(iter(numbers), type)
        except ValueError as error:
            raise ValueError(f"the input {name} has the type {type}, but {error}") from None

    def check_all_taken(self) -> None:
        if self._taken < len(self._flat):
            raise ValueError(f"{self._program} has {self._mismatch()}")

    def _mismatch(self) -> str:
        return (
            f"the inputs {self._names!s:.400}, but got {self._got}. Pass parameters= with a value "
            "for each: a dict by name, or one flat array of all their numbers in that order."
        )


def _numbers(owner: str, given: Any) -> tuple[tuple[int, ...], list[Value]]:
    """Its shape, and its numbers in order. Known integers keep every digit."""
    if isinstance(given, int):
        return (), [Value(INT, int(given))]
    if isinstance(given, list | tuple):
        # One by one, so that a traced item leaves the others known.
        items = [_numbers(owner, one) for one in given]
        if len(shapes := {shape for shape, _ in items} or {()}) > 1:
            raise ValueError(f"{owner} has items of different shapes. Give one array, or a dict.")
        return (len(items), *shapes.pop()), [one for _, numbers in items for one in numbers]
    if not is_traced(given) and (whole := np.asarray(given)).dtype.kind in "biu":
        return whole.shape, [Value(INT, int(one)) for one in whole.ravel().tolist()]
    array = check_angles(owner, given)
    if not is_traced(array):
        return array.shape, [Value(FLOAT, float(one)) for one in np.asarray(array).ravel()]
    return array.shape, [Value(FLOAT, one) for one in (array.ravel() if array.shape else [array])]


def _nested(numbers: Iterator[Value], type: Type) -> Value:
    if not type.shape:
        # A program may turn any number into a bool, but one that is passed in must be 0 or 1.
        given = converted(next(numbers), BIT) if type == BOOL else next(numbers)
        return converted(given, type)
    inner = type._replace(shape=type.shape[1:])
    return Value(type, tuple(_nested(numbers, inner) for _ in range(type.shape[0])))
