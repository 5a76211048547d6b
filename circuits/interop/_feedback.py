"""What the readers share for programs that measure, reset and branch on outcomes.

Other formats let a condition be any function of the outcomes. It is worked out for each setting of
those that it reads, and becomes a `When` for each setting that satisfies it.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from .._gates.channel_table import RESET
from .._gates.circuit import Circuit
from .._gates.feedback import MidMeasure, Reset, When
from .._gates.gate import Gate

MAX_CASES = 4096
_MOST_ASSUMED = 64

_Found = TypeVar("_Found")


class Outcome(NamedTuple):
    name: str
    version: int = 0
    """How many measurements had that name before this one."""


Assumed = Mapping[Outcome, int]
NOTHING_ASSUMED: Assumed = MappingProxyType({})


class Needs(ValueError):
    """An outcome was read, and no value is assumed for it. Outside `cases`, that is an error."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(
            f"{outcome.name!r:.80} holds the result of a measurement, which may choose gates and "
            "values, but not the length of a loop, a size or a gate's definition. Write out a "
            "fixed number of rounds, each under an if."
        )
        self.outcome = outcome


def assumed_bit(assumed: Assumed, outcome: Outcome) -> int:
    if outcome not in assumed:
        raise Needs(outcome)
    return assumed[outcome]


def cases(evaluate: Callable[[Assumed], _Found], assumed: Assumed) -> list[tuple[Assumed, _Found]]:
    """Each result of `evaluate`, with the outcomes that lead to it. No two cases can both hold.
    Neighbours whose results are the same object are one case."""
    count = 0

    def split(assumed: Assumed) -> list[tuple[Assumed, _Found]]:
        nonlocal count
        if (count := count + 1) > 2 * MAX_CASES or len(assumed) > _MOST_ASSUMED:
            raise ValueError(
                f"this depends on more than {_MOST_ASSUMED} outcomes, or on more than "
                f"{MAX_CASES:,} settings of them. Test fewer bits at once."
            )
        try:
            return [(assumed, evaluate(assumed))]
        except Needs as needs:
            if (outcome := needs.outcome) in assumed:
                raise
        zero, one = (split({**assumed, outcome: bit}) for bit in (0, 1))
        is_same = len(zero) == len(one) == 1 and zero[0][1] is one[0][1]
        return [(assumed, zero[0][1])] if is_same else zero + one

    return split(assumed)


def bit_name(register: str, index: int, size: int) -> str:
    return register if size == 1 else f"{register}[{index}]"


class Outcomes:
    """The latest measurement of each name, as a program is read."""

    def __init__(self) -> None:
        self.latest: dict[str, Outcome] = {}

    def measured(self, name: str) -> Outcome:
        self.latest[name] = Outcome(
            name, self.latest[name].version + 1 if name in self.latest else 0
        )
        return self.latest[name]

    def conditions(self, assumed: Assumed) -> dict[str, int]:
        """For `When`, which can test only the latest outcome of each name."""
        for outcome in assumed:
            if outcome != self.latest[outcome.name]:
                raise ValueError(
                    f"this depends on a value of {outcome.name!r:.80} that a later measurement has "
                    "replaced. Measure into another bit."
                )
        return {outcome.name: bit for outcome, bit in assumed.items()}


def conditional(conditions: Mapping[str, int], gate: Gate) -> Gate:
    return When(conditions, gate) if conditions else gate


def collapse(name: str | None, wire: int) -> Gate:
    """A measurement, or with no name a reset."""
    return Reset(wire) if name is None else MidMeasure(name, wire)


def circuit_from(qubits: int, gates: list[Gate]) -> Circuit:
    """Without the resets that come before anything else on their wires, and the measurements that
    nothing follows or reads. A program that has no others is unitary."""
    gates = list(_without_first_resets(gates))
    final, recorded, kept = _final_measurements(gates), set[Hashable](), []
    for index, gate in enumerate(gates):
        name = gate._operations[0].outcome if gate._operations else None
        # One that replaces a kept outcome stays, so that the name means what it does in the file.
        if index not in final or name in recorded:
            kept.append(gate)
            recorded.add(name)
    return Circuit(qubits, kept)


def _without_first_resets(gates: list[Gate]) -> Iterator[Gate]:
    used: set[int] = set()
    for gate in gates:
        is_reset = any(op.type is RESET for op in gate._operations)
        wires = [wire for op in gate._operations for wire in op.all_wires]
        if not is_reset or used.intersection(wires):
            used.update(wires)
            yield gate


def _final_measurements(gates: list[Gate]) -> set[int]:
    final, busy, read = set[int](), set[int](), set[str]()
    for index, gate in reversed(list(enumerate(gates))):
        for op in gate._operations:
            if op.outcome is not None and op.wires[0] not in busy and op.outcome not in read:
                final.add(index)
                continue
            if op.outcome is not None and not op.conditions:
                read.discard(op.outcome)
            busy.update(op.all_wires)
            read.update(name for name, _ in op.conditions)
    return final
