"""Cuts gates and channels into steps that one loop can run on a density matrix.

The matrix is a state whose index holds a row, any spare classical bits, and a column. A gate is its
matrix on the row and the conjugate on the column, and a channel is one dense block on both.

There are two sizes of step. A long one holds many channels, and is undone by inverting them. Each
is also cut into short steps, a lone channel or the gates between two, for when that would lose too
many digits. Steps of the same structure share their blocks, and all lay out their entries alike.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import read

from .._base.indexing import gather
from .._gates.channel_table import CHANNELS, RESET, mixing_of
from .._gates.gate import Operation
from .._gates.parts import Form, Kind, Part
from .._gates.table import GateType, Takes, pauli_frame
from .blocks import Block, BlockList, Undo, matrix_parts, part_entries, parts_of, place
from .outcomes import Recording

_MOST_CHANNELS = 64
_MOST_OPERATIONS = 256
_MOST_GIVEN = 2048
_WIDEST_INVERTED = 2
"""In wires. A wider channel takes longer to invert than to recompute up to."""
_VALID_RATE = 0.5

_FRAME = GateType("Frame", None, parts=lambda count, word: pauli_frame(count, word)[0])
_CLEAR = GateType("Clear", 2, takes=Takes.COLLAPSE)
_ANGLES, _RATES, _GIVEN = (range(k, k + 1) for k in range(3))


class Numbers(NamedTuple):
    """Something for each of three arrays, which are in the order of the operations."""

    angles: jax.Array
    rates: jax.Array
    given: jax.Array
    """The entries of users' matrices, and of the superoperators of their Kraus matrices."""


class Rows(NamedTuple):
    """A table of the long steps and then the short ones."""

    structure: np.ndarray
    restored: np.ndarray
    """The structure that goes back from a lone channel's input. For other steps, their own."""
    firsts: np.ndarray
    """Where the step's `Numbers` start."""
    start: np.ndarray
    end: np.ndarray
    """The short steps that it covers."""
    postselection: np.ndarray
    """Which one it is, or -1."""


def given_size(op: Operation) -> int:
    if op.type.takes is Takes.KRAUS:
        return 16 ** len(op.wires)
    if op.type.matrix is not None:
        return 4 ** len(op.wires)
    return 0 if op.type.takes is Takes.RATES else op.matrix_size


def _sizes(op: Operation) -> tuple[int, int, int]:
    return len(op.type.angles), len(op.type.rates), given_size(op)


def _simplified(op: Operation) -> Iterator[Operation]:
    if op.type is CHANNELS["PauliError"]:
        _, pivot, letter = pauli_frame(len(op.wires), str(op.option))
        row = {"I": op.type, "X": CHANNELS["BitFlip"], "Z": CHANNELS["PhaseFlip"]}[letter]
        yield op._replace(type=_FRAME)
        yield op._replace(type=row, wires=(op.wires[pivot],), option=None)
        yield op._replace(type=_FRAME, inverted=True)
        return
    if isinstance(op.option, Recording) and op.option.clears:
        yield Operation(_CLEAR, op.wires)
    yield op


def _is_never_inverted(op: Operation) -> bool:
    is_wide = op.type.takes is Takes.KRAUS and len(op.wires) > _WIDEST_INVERTED
    return is_wide or op.type.takes is Takes.COLLAPSE


def _long_steps(operations: Sequence[Operation]) -> Iterator[tuple[int, int]]:
    start = channels = given = 0
    for index, op in enumerate(operations):
        is_full = channels == _MOST_CHANNELS or index - start == _MOST_OPERATIONS
        is_cut = _is_never_inverted(op) or _is_never_inverted(operations[start])
        if index > start and (is_full or is_cut or given + given_size(op) > _MOST_GIVEN):
            yield start, index
            start, channels, given = index, 0, 0
        channels, given = channels + (not op.is_unitary), given + given_size(op)
    yield start, len(operations)


def _short_steps(operations: Sequence[Operation], start: int, end: int) -> list[tuple[int, int]]:
    channels = [index for index in range(start, end) if not operations[index].is_unitary]
    return list(itertools.pairwise(sorted({start, end, *channels, *(i + 1 for i in channels)})))


@functools.cache
def _collapse(row: GateType, wires: int, option: Recording | None) -> tuple[float, ...]:
    """Its matrix. The index is a wire's row, its column, and then any bit for the outcome."""
    if row is _CLEAR:
        return tuple(np.kron(np.eye(4), [[1, 1], [0, 0]]).ravel())
    matrix = np.zeros((2, 2, wires) * 2)
    postselect, only_if, _ = option or Recording(None)
    for old in range(wires):
        if only_if not in (None, old):
            matrix[:, :, old, :, :, old] = np.eye(4).reshape(2, 2, 2, 2)
            continue
        for bit in (0, 1) if postselect is None else (postselect,):
            left = 0 if row is RESET else bit
            matrix[left, left, bit * (wires - 1), bit, bit, old] = 1
    return tuple(matrix.ravel())


class StepBlocks(BlockList):
    """Its inputs are the three arrays of `Numbers`, each as a whole."""

    angle_count = _ANGLES.stop

    def __init__(self, qubits: int, blocks: list[Block], entry_count: int, undo: Undo) -> None:
        self.qubits, self.blocks, self.entry_count, self.undo = qubits, blocks, entry_count, undo

    def restored(self) -> "StepBlocks":
        blocks = [block._replace(form=Form.RESTORED) for block in self.blocks]
        return StepBlocks(self.qubits, blocks, self.entry_count, Undo.RESTORED)


class _Layout:
    """Where a step's entries lie: its parts', the given ones, the conjugates of those two, the
    channels of each type, and all the constant matrices."""

    def __init__(self, structures: Sequence[Sequence[Operation]]) -> None:
        self.widths = np.max(
            [(1, 1, 1), *(np.sum([(0, 0, 0), *map(_sizes, own)], 0) for own in structures)], 0
        )
        self.parts = max(1, *(len(_part_rows(own)) for own in structures))
        self.half = end = 4 * self.parts + int(self.widths[2])
        self.channels: Counter[GateType] = Counter()
        self.first_channel: dict[GateType, int] = {}
        self.constants: dict[tuple[float, ...], int] = {}
        for own in structures:
            self.channels |= Counter(op.type for op in own if op.type.takes is Takes.RATES)
        end *= 2
        for row, count in self.channels.items():
            self.first_channel[row], end = end, end + 16 * count
        for op in itertools.chain(*structures):
            if op.type.takes is Takes.COLLAPSE:
                matrix = _collapse(op.type, len(op.wires), op.option)
                end += len(matrix) * (self.constants.setdefault(matrix, end) == end)
        self.size = end


def _own_parts(op: Operation) -> Sequence[Part]:
    return parts_of(op.type, len(op.wires), op.option, op.inverted)


def _part_key(part: Part, index: int, number: int) -> tuple[object, ...]:
    """Parts that do not turn share a row of entries."""
    return part.constant if part.angle is None else (index, number)


def _part_rows(operations: Sequence[Operation]) -> dict[tuple[object, ...], int]:
    keys = (
        _part_key(part, index, number)
        for index, op in enumerate(operations)
        for number, part in enumerate(_own_parts(op))
    )
    return {key: row for row, key in enumerate(dict.fromkeys(keys))}


class Steps:
    """The steps of some operations whose outcomes have been placed. It is hashed by identity.

    If they start `from_zero`, the first structure serves the first long step alone, so that a back
    end may leave out the wires that are still 0.
    """

    def __init__(
        self,
        qubits: int,
        spare_wires: int,
        operations: Sequence[Operation],
        first_gate: int,
        from_zero: bool,
    ) -> None:
        self.from_zero = from_zero
        self._to_column, self.qubits = qubits + spare_wires, 2 * qubits + spare_wires
        numbered = [(k, own) for k, op in enumerate(operations) for own in _simplified(op)]
        simple = [op for _, op in numbered]
        long = list(_long_steps(simple))
        groups = [_short_steps(simple, *bounds) or [bounds] for bounds in long]
        short = list(itertools.chain(*groups))
        self.long_count, self.short_count = len(long), len(short)
        self.long_step_of = np.repeat(np.arange(len(long), dtype=np.int32), list(map(len, groups)))
        self.channels = {
            numbered[a][0]: (step, simple[a])
            for step, (a, b) in enumerate(short)
            if b > a and not simple[a].is_unitary
        }
        """For each channel's index among the operations, its short step and its simple form."""
        self.never_inverted = np.array([b > a and _is_never_inverted(simple[a]) for a, b in short])

        numbers: dict[tuple[bool, tuple[Operation, ...]], int] = {}
        structure = [
            numbers.setdefault((from_zero and k == 0, tuple(simple[a:b])), len(numbers))
            for k, (a, b) in enumerate(long + short)
        ]
        known = [own for _, own in numbers]
        self._layout = _Layout(known)
        self.widths = tuple(self._layout.widths.tolist())
        self._formulas: dict[Part, int] = {Part(Kind.PAIR, ()): 0}
        self.structures, tables = zip(*map(self._place, known), strict=True)
        self._tables = jax.tree.map(lambda *rows: np.array(rows, np.int32), *tables)
        lone = [k for k, own in enumerate(known) if len(own) == 1 and not own[0].is_unitary]
        self.restored = tuple(self.structures[k].restored() for k in lone)
        restored = np.arange(len(known))
        restored[lone] = len(known) + np.arange(len(lone))

        postselects = [
            k
            for k, op in enumerate(simple)
            if isinstance(op.option, Recording) and op.option.postselect is not None
        ]
        self.postselections = tuple(first_gate + numbered[k][0] for k in postselects)
        which = np.full(len(simple) + 1, -1)
        which[postselects] = range(len(postselects))
        starts = [a for a, _ in long + short]
        edges = np.cumsum([0, *map(len, groups)]), np.arange(len(short) + 1)
        columns = (
            structure,
            restored[structure],
            np.cumsum([(0, 0, 0), *map(_sizes, simple)], 0)[starts],
            np.concatenate([own[:-1] for own in edges]),
            np.concatenate([own[1:] for own in edges]),
            which[starts],
        )
        self.rows = Rows(*(np.array(column, np.int32) for column in columns))

    def _place(self, operations: Sequence[Operation]) -> tuple[StepBlocks, object]:
        """A structure's blocks. Then each part's formula and angle, and each channel's rates."""
        layout, rows, blocks = self._layout, _part_rows(operations), list[Block]()
        formulas, angles = np.zeros((2, layout.parts), int)
        spare = layout.widths[1]
        rates = {row: np.full((n, len(row.rates)), spare) for row, n in layout.channels.items()}
        angle, rate, given = 0, 0, 4 * layout.parts
        seen: Counter[GateType] = Counter()

        def add_gate(op: Operation, part: Part, entry: int, inputs: range) -> None:
            for shift, offset in (0, 0), (self._to_column, layout.half):
                controls = [*op.conditions, *((w + shift, value) for w, value in op.controls)]
                wires = [wire + shift for wire in op.wires]
                blocks.append(place(self.qubits, controls, part, wires, entry + offset, inputs))

        def add_channel(op: Operation, form: Form, entry: int, inputs: range) -> None:
            count = 1 if op.type.takes is Takes.COLLAPSE else len(op.wires)
            own, spares = op.wires[:count], op.wires[count:]
            wires = [*own, *(wire + self._to_column for wire in own), *spares]
            part = Part(Kind.DENSE, tuple(range(len(wires))), Form.CHANNEL if spares else form)
            blocks.append(place(self.qubits, op.conditions, part, wires, entry, inputs))

        for index, op in enumerate(operations):
            if op.type.takes is Takes.RATES:
                rates[op.type][seen[op.type]] = rate + np.arange(len(op.type.rates))
                add_channel(
                    op, Form.CROSSED, layout.first_channel[op.type] + 16 * seen[op.type], _RATES
                )
                seen[op.type] += 1
            elif op.type.takes is Takes.KRAUS:
                add_channel(op, Form.CHANNEL, given, _GIVEN)
            elif op.type.takes is Takes.COLLAPSE:
                matrix = _collapse(op.type, len(op.wires), op.option)
                add_channel(op, Form.CROSSED, layout.constants[matrix], range(0))
            elif given_size(op):
                for number, part in enumerate(matrix_parts(op)):
                    add_gate(op, part, given + 4 * number, _GIVEN)
            for number, part in enumerate(_own_parts(op)):
                row, turns = rows[_part_key(part, index, number)], part.angle is not None
                formula = part._replace(kind=Kind.PAIR, wires=(), level=(), controls=(), angle=None)
                formulas[row] = self._formulas.setdefault(formula, len(self._formulas))
                angles[row] = angle + (part.angle or 0) if turns else layout.widths[0]
                add_gate(op, part, 4 * row, _ANGLES if turns else range(0))
            angle, rate, given = (
                a + b for a, b in zip((angle, rate, given), _sizes(op), strict=True)
            )
        tables = formulas, angles, list(rates.values())
        return StepBlocks(self.qubits, blocks, layout.size, Undo.INVERSE), tables

    def entries(self, structure: jax.Array, own: Numbers) -> jax.Array:
        """A step's entries, from `widths` numbers that start with its own."""
        formulas, angle_places, rate_places = read(self._tables, structure)
        dtype, known = own.given.dtype, list(self._formulas)
        table = np.array([(part.constant, part.cosine, part.sine) for part in known], dtype)
        scales = np.array([part.scale for part in known], own.angles.dtype)
        angles = gather(jnp.pad(own.angles, (0, 1)), angle_places)
        parts = part_entries(
            angles * gather(jnp.asarray(scales), formulas),
            gather(jnp.asarray(table), formulas).swapaxes(0, 1),
        )
        sections = [parts, own.given, parts.conj(), own.given.conj()]
        rates = jnp.pad(own.rates, (0, 1), constant_values=_VALID_RATE)
        for row, places in zip(self._layout.channels, rate_places, strict=True):
            sections.append(_superoperators(mixing_of(row, gather(rates, places))).astype(dtype))
        constants = np.array(list(itertools.chain(*self._layout.constants)), dtype)
        return jnp.concatenate([*sections, constants])


def _superoperators(mixing: Sequence[jax.Array]) -> jax.Array:
    up, down, keep, swap = mixing
    zero = jnp.zeros_like(up)
    rows = (
        (1 - up, zero, zero, down),
        (zero, keep, swap, zero),
        (zero, swap, keep, zero),
        (up, zero, zero, 1 - down),
    )
    return jnp.stack(list(itertools.chain(*rows)), axis=1).ravel()


@functools.lru_cache(maxsize=64)
def steps_of(
    qubits: int,
    spare_wires: int,
    operations: tuple[Operation, ...],
    first_gate: int,
    from_zero: bool,
) -> Steps:
    return Steps(qubits, spare_wires, operations, first_gate, from_zero)
