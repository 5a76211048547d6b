"""Finds a wire to hold each outcome of a measurement, for as long as it is needed.

A measured wire holds its own outcome until something acts on it again. Otherwise the outcome is
copied to a spare wire, numbered after the circuit's own. A condition is then a control.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .._gates.channel_table import MID_MEASURE, RESET
from .._gates.gate import Operation, Operations
from .._gates.table import GATES


class Placement(NamedTuple):
    operations: Operations
    """One for each of the circuit's. Their conditions name wires, and not outcomes."""
    spare_wires: int
    wires: dict[str, int]
    """Where each outcome that was asked for is, at the end."""
    postselected: tuple[tuple[int, int], ...] = ()
    """Wires, and the values that they must hold at the end."""


class Recording(NamedTuple):
    """The option of a placed measurement, whose second wire, if it has one, takes the outcome."""

    postselect: int | None
    only_if: int | None = None
    """It acts only where the second wire holds this value."""
    clears: bool = False
    """Whether the second wire is set to 0 first, even where the conditions are not met."""


@dataclasses.dataclass(eq=False)
class _Outcome:
    """It lasts from a measurement until another surely replaces it."""

    first: int
    last_read: int
    is_conditional: bool
    """Whether a measurement that may be skipped writes it before it is last read."""
    may_be_replaced: bool = False
    wire: int = -1


class _Uses(NamedTuple):
    read: list[list[_Outcome]]
    written: dict[int, _Outcome]
    """These two are by operation."""
    wanted: dict[str, _Outcome]
    next_touch: dict[int, int]
    """For each measurement, the next operation on its wire, if there is one."""


def _uses(operations: Sequence[Operation], wanted: Sequence[str]) -> _Uses:
    latest: dict[str, _Outcome] = {}
    uses, measured = _Uses([], {}, {}, {}), dict[int, int]()

    def read(name: str | int, index: int, reader: str) -> _Outcome:
        if name not in latest:
            raise ValueError(
                f"{reader} needs the outcome {name!r}, which no MidMeasure before it gives. "
                f"The outcomes so far are {list(latest)!r:.200}."
            )
        found = latest[str(name)]
        found.last_read = index
        found.is_conditional |= found.may_be_replaced
        return found

    for index, op in enumerate(operations):
        uses.read.append(
            [read(n, index, f"{op.type.name} (gate {index})") for n, _ in op.conditions]
        )
        for wire in op.all_wires if measured else ():
            if wire in measured:
                uses.next_touch[measured.pop(wire)] = index
        if (name := op.outcome) is not None:
            if op.conditions and name in latest:
                latest[name].may_be_replaced = True
            else:
                latest[name] = _Outcome(index, index, bool(op.conditions))
            uses.written[index], measured[op.wires[0]] = latest[name], index
    uses.wanted.update({name: read(name, len(operations), "A measurement") for name in wanted})
    return uses


def check_outcomes_exist(operations: Operations) -> None:
    """That each condition comes after a measurement of its outcome."""
    if not operations.are_unitary:
        _uses(operations, ())


def _conditions(op: Operation, read: Sequence[_Outcome]) -> dict[int, int]:
    return {one.wire: value for one, (_, value) in zip(read, op.conditions, strict=True)}


@functools.lru_cache(maxsize=16)
def on_density_matrix(qubits: int, operations: Operations, wanted: tuple[str, ...]) -> Placement:
    """A spare wire is a classical bit, and serves again once its outcome has been read."""
    uses, holders, placed = _uses(operations, wanted), list[_Outcome](), []
    for index, op in enumerate(operations):
        conditions = _conditions(op, uses.read[index])
        if (outcome := uses.written.get(index)) is not None:
            is_new, is_read = outcome.first == index, outcome.last_read > index
            is_disturbed = uses.next_touch.get(index, len(operations) + 1) <= outcome.last_read
            if is_new and is_read and (is_disturbed or outcome.is_conditional):
                free = (k for k, holder in enumerate(holders) if holder.last_read < index)
                place = next(free, len(holders))
                holders[place : place + 1], outcome.wire = [outcome], qubits + place
            elif is_new:
                outcome.wire = op.wires[0]
            if is_read and outcome.wire >= qubits:
                only_if, clears = conditions.pop(outcome.wire, None), is_new and bool(conditions)
                option = Recording(op.postselect, only_if, clears)
                op = op._replace(wires=(*op.wires, outcome.wire), option=option)
            else:
                op = op._replace(option=Recording(op.postselect))
        placed.append(op._replace(conditions=tuple(conditions.items())) if op.conditions else op)
    wires = {name: outcome.wire for name, outcome in uses.wanted.items()}
    return Placement(Operations(placed), len(holders), wires)


@functools.lru_cache(maxsize=16)
def on_statevector(
    qubits: int,
    operations: Operations,
    wanted: tuple[str, ...],
    coherent: frozenset[int],
    from_zero: bool,
) -> Placement | None:
    """With gates alone, and a new wire for each reset and for each outcome that must be copied.
    `None` if there is noise, or a measurement that may be skipped.

    The final measurements can tell whether the `coherent` wires have been measured.
    """
    uses, spare = _uses(operations, wanted), itertools.count(qubits)
    placed, postselected, idle = [], [], set(range(qubits) if from_zero else ())
    for index, op in enumerate(operations):
        controls = (*_conditions(op, uses.read[index]).items(), *op.controls)
        wires = op.wires
        if op.type is RESET and wires[0] in idle:
            op = Operation(GATES["Identity"], ())
        elif op.type is RESET:
            op = Operation(GATES["SWAP"], (*wires, next(spare)))
        elif op.type is MID_MEASURE and not controls:
            is_copied = index in uses.next_touch or wires[0] in coherent
            wire = uses.written[index].wire = next(spare) if is_copied else wires[0]
            postselected += [] if op.postselect is None else [(wire, op.postselect)]
            op = Operation(GATES["CNOT" if is_copied else "Identity"], (*wires, wire) * is_copied)
        elif not op.is_unitary:
            return None
        idle.difference_update(op.wires)
        placed.append(op._replace(controls=controls, conditions=()))
    final = {name: outcome.wire for name, outcome in uses.wanted.items()}
    return Placement(Operations(placed), next(spare) - qubits, final, tuple(postselected))
