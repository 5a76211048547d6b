"""The values of OpenQASM 3's variables that depend on measurements.

Such a value is known only once some outcomes are assumed. Reading it raises `Needs` for the first
that is not, and whatever was being worked out is then done again for both of its values.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence

from .._feedback import Assumed, Outcome, assumed_bit, cases
from .qasm3_values import BIT, NotKnown, Type, Value, known


class Measured(abc.ABC):
    """It stands in the `data` of a variable's value."""

    @abc.abstractmethod
    def given(self, assumed: Assumed) -> Value: ...


@dataclasses.dataclass(frozen=True)
class Bits(Measured):
    """A register that has been measured into, from its least significant bit."""

    bits: tuple[int | Outcome, ...]

    def bit(self, place: int, assumed: Assumed) -> Value:
        own = self.bits[place]
        return Value(BIT, assumed_bit(assumed, own) if isinstance(own, Outcome) else own)

    def given(self, assumed: Assumed) -> Value:
        number = sum(self.bit(place, assumed).data << place for place in range(len(self.bits)))
        return Value(Type("bit", len(self.bits)), number)


@dataclasses.dataclass(frozen=True)
class Table(Measured):
    """The value in each case."""

    rows: Sequence[tuple[Assumed, Value]]

    def given(self, assumed: Assumed) -> Value:
        holds = (
            value
            for own, value in self.rows
            if all(assumed_bit(assumed, outcome) == bit for outcome, bit in own.items())
        )
        return resolved(next(holds), assumed)


def resolved(value: Value, assumed: Assumed) -> Value:
    if isinstance(value.data, Measured):
        return value.data.given(assumed)
    if value.data is None:
        raise NotKnown(value.problem)
    return value


def tabulated(evaluate: Callable[[Assumed], Value], old: Value, branch: Assumed) -> Value:
    """A variable after an assignment, which happens only in the `branch` of some outcomes."""

    def after(assumed: Assumed) -> Value:
        is_taken = all(assumed_bit(assumed, outcome) == bit for outcome, bit in branch.items())
        return evaluate(assumed) if is_taken else old

    rows = cases(after, {})
    return rows[0][1] if len(rows) == 1 else Value(old.type, Table(rows))


def bits_of(name: str, value: Value) -> tuple[int | Outcome, ...]:
    """Of a register that is about to be measured into. Bits that were never set are 0."""
    if isinstance(value.data, Bits):
        return value.data.bits
    width = value.type.width
    if value.type.base not in ("bit", "bool") or value.type.shape or not width:
        raise NotKnown(
            f"{name!r:.80} holds a measurement, but is not made of bits. Declare it as bit[n]."
        )
    if isinstance(value.data, Measured):
        raise NotKnown(
            f"{name!r:.80} holds both measurements and values worked out from them. Use a "
            "register for each."
        )
    number = 0 if value.data is None else known(value, "a register that is measured into")
    return tuple(number >> place & 1 for place in range(width))
