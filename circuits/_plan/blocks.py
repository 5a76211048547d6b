"""From gates to blocks: parts placed on the bits of a state index, with their matrix entries.

Every back end takes the same flat array of entries. It comes from the angles by ordinary JAX, in
a number of operations that does not grow with the circuit.
"""

import abc
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import Array, padded, take
from .._base.bits import bits_of, mask_of
from .._base.checks import Fault, nearer_unitary, not_unitary, tolerance, unitarity_error
from .._gates.gate import Operation
from .._gates.parameters import Parameters
from .._gates.parts import Form, Kind, Part
from .._gates.table import GateType, Option, Takes


class Block(NamedTuple):
    """Masks and positions are bits of a state's index: wire 0 is the highest."""

    kind: Kind
    form: Form
    bits: tuple[int, ...]
    """Its targets, in the order of its matrix."""
    targets: int
    level: int
    """The targets that are 1 in a pair's first level."""
    controls: int
    control_values: int
    first_entry: int
    inputs: range
    """What its entries depend on, among the angles and then the matrices' numbers."""

    def moved(self, place: Callable[[int], int | None]) -> "Block":
        """With each bit at its new place. One that has no place is dropped."""
        kind, form, bits, _, level, controls, values, first_entry, inputs = self
        new_bits, new_targets, new_level, new_controls, new_values = [], 0, 0, 0, 0
        for bit in bits:
            if (new := place(bit)) is not None:
                new_bits.append(new)
                new_targets |= 1 << new
                new_level |= (level >> bit & 1) << new
        for bit in bits_of(controls):
            if (new := place(bit)) is not None:
                new_controls |= 1 << new
                new_values |= (values >> bit & 1) << new
        masks = new_targets, new_level, new_controls, new_values
        return Block(kind, form, tuple(new_bits), *masks, first_entry, inputs)

    def is_trained(self, trained: bytes) -> bool:
        """`trained` has a 1 for each input being differentiated."""
        return 1 in trained[self.inputs.start : self.inputs.stop]

    @property
    def moves(self) -> int:
        """The bits along which it moves amplitudes."""
        return 0 if self.kind == Kind.DIAGONAL else self.targets

    @property
    def support(self) -> int:
        return self.targets | self.controls

    @property
    def entry_count(self) -> int:
        if self.kind == Kind.DIAGONAL:
            return 2 ** len(self.bits)
        return 4 ** len(self.bits) if self.kind == Kind.DENSE else 4


@functools.lru_cache(maxsize=1024)
def parts_of(row: GateType, wires: int, option: Option, inverted: bool) -> Sequence[Part]:
    if row.takes is Takes.BITS and option is None:
        return ()
    parts = row.parts(wires, option) if callable(row.parts) else row.parts or ()
    return [part.inverse() for part in reversed(parts)] if inverted else parts


def matrix_parts(op: Operation) -> list[Part]:
    """For a gate whose matrix is given. Traced bits have one of four entries for each wire."""
    wires = tuple(range(len(op.wires)))
    if op.type.takes is Takes.BITS:
        return [Part(Kind.PAIR, (wire,)) for wire in wires]
    if op.type.takes is Takes.DIAGONAL:
        return [Part(Kind.DIAGONAL, wires)]
    return [Part(Kind.PAIR if len(wires) == 1 else Kind.DENSE, wires)]


def place(
    qubits: int,
    controls: Iterable[tuple[int, int]],
    part: Part,
    wires: Sequence[int],
    first_entry: int,
    inputs: range,
) -> Block:
    """A part of a gate on `wires`, under that gate's `controls`."""
    top = qubits - 1
    bits = tuple([top - wires[wire] for wire in part.wires])
    level = mask_of(top - wires[wire] for wire in part.level) if part.level else 0
    mask = values = 0
    for wire, value in (*controls, *[(wires[w], v) for w, v in part.controls]):
        mask |= 1 << top - wire
        values |= value << top - wire
    return Block(
        part.kind, part.form, bits, mask_of(bits), level, mask, values, first_entry, inputs
    )


class _Matrix(NamedTuple):
    """A matrix that the user gave, or gave a function for."""

    gate: int
    op: Operation
    first_entry: int
    side: int
    diagonal: bool

    @property
    def positions(self) -> np.ndarray:
        return self.first_entry + np.arange(self.side ** (2 - self.diagonal))


class Undo(enum.Enum):
    """How the backward pass finds the state before some blocks."""

    ADJOINT = enum.auto()
    """By their conjugate transposes, since all are unitary."""
    INVERSE = enum.auto()
    RESTORED = enum.auto()
    """It is given that state, in place of the one after them."""


class BlockList:
    """Blocks in order, as a back end takes them. Plans are cached by its identity."""

    qubits: int
    blocks: list[Block]
    entry_count: int
    angle_count: int
    """The blocks' inputs from here on are numbers that the user gave."""
    undo: Undo = Undo.ADJOINT

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)


class GateBlocks(BlockList, abc.ABC):
    """Those of a run of gates, with the function from the gates' numbers to their entries."""

    matrix_count: int

    @abc.abstractmethod
    def entries(self, angles: jax.Array, matrices: jax.Array) -> jax.Array:
        """All matrix entries, in the dtype of `matrices`."""

    def unitarity_faults(self, angles: jax.Array, matrices: jax.Array, limit: float) -> list[Fault]:
        return []


class Blocks(GateBlocks):
    """Some gates' blocks. Entries are the given matrices, those of users' gates, then parts'."""

    def __init__(self, qubits: int, operations: Sequence[Operation], first_gate: int = 0) -> None:
        self.qubits = qubits
        self.blocks = []
        self.angle_count = sum(len(op.type.angles) for op in operations)
        self.matrix_count = sum(op.matrix_size for op in operations)
        self._matrices: list[_Matrix] = []
        self._tables: dict[np.dtype, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        # Constant parts come first, so that the others' angles are often a plain slice.
        kinds = [parts_of(op.type, len(op.wires), op.option, op.inverted) for op in operations]
        constants = {part.constant: part for own in kinds for part in own if part.angle is None}
        self._constant_rows = {constant: row for row, constant in enumerate(constants)}
        self._parts: list[Part] = list(constants.values())
        self._positions: list[int] = []
        self._first_angles: dict[GateType, list[int]] = defaultdict(list)

        next_of_type, self._first_part = {}, self.matrix_count
        for op in operations:
            if op.type.matrix is not None and op.type not in next_of_type:
                next_of_type[op.type] = self._first_part
                self._first_part += 4 ** len(op.wires) * sum(o.type is op.type for o in operations)

        self._first_part += -self._first_part % 4

        angle = given = 0
        for gate, (op, parts) in enumerate(zip(operations, kinds, strict=True), first_gate):
            if op.type.matrix is not None:
                self._first_angles[op.type].append(angle)
                inputs = range(angle, angle + len(op.type.angles))
                self._add_matrices(gate, op, next_of_type[op.type], inputs)
                next_of_type[op.type] += 4 ** len(op.wires)
            elif size := op.matrix_size:
                inputs = range(self.angle_count + given, self.angle_count + given + 1)
                self._add_matrices(gate, op, given, inputs)
                given += size
            else:
                for part in parts:
                    self._add_part(op, part, angle)
            angle += len(op.type.angles)
        self.entry_count = self._first_part + 4 * len(self._parts)

    def _add_part(self, op: Operation, part: Part, first_angle: int) -> None:
        if part.angle is None:
            row, inputs = self._constant_rows[part.constant], range(0)
        else:
            row, angle = len(self._parts), first_angle + part.angle
            inputs = range(angle, angle + 1)
            self._parts.append(part)
            self._positions.append(angle)
        entry = self._first_part + 4 * row
        self.blocks.append(place(self.qubits, op.controls, part, op.wires, entry, inputs))

    def _add_matrices(self, gate: int, op: Operation, first_entry: int, inputs: range) -> None:
        for number, part in enumerate(matrix_parts(op)):
            entry, diagonal = first_entry + 4 * number, part.kind == Kind.DIAGONAL
            self._matrices.append(_Matrix(gate, op, entry, 2 ** len(part.wires), diagonal))
            self.blocks.append(place(self.qubits, op.controls, part, op.wires, entry, inputs))

    def entries(self, angles: jax.Array, matrices: jax.Array) -> jax.Array:
        sections = []
        if self._matrices:
            given = self._unitary(self._matrix_entries(angles, matrices))
            sections.append(jnp.pad(given, (0, self._first_part - len(given))))
        if self._parts:
            positions, scales, table = self.tables(matrices.dtype)
            turned = jnp.pad(take(angles, positions) * scales, (len(self._constant_rows), 0))
            sections.append(part_entries(turned, table))
        return jnp.concatenate(sections) if sections else matrices

    def tables(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each part that turns, its place among the angles and the scale of that angle. Then
        the table for `part_entries`, in which those parts are last."""
        if dtype not in self._tables:
            rows = [(part.constant, part.cosine, part.sine) for part in self._parts]
            turning = self._parts[len(self._constant_rows) :]
            self._tables[dtype] = (
                np.array(self._positions, int),
                np.array([part.scale for part in turning], np.finfo(dtype).dtype),
                np.ascontiguousarray(np.array(rows, dtype).reshape(-1, 3, 4).swapaxes(0, 1)),
            )
        return self._tables[dtype]

    def padded_tables(self, matrices: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
        """`tables` for all the entries, given `known_matrix_entries`, in `rows` rows of four.

        For each part that turns, its place among the angles and its row. Then each row's scale,
        and the table.
        """
        positions, scales, table = self.tables(matrices.dtype)
        first, end = self._first_part // 4, self.entry_count // 4
        places = np.arange(end - len(positions), end)
        all_scales, whole = np.zeros(rows, scales.dtype), np.zeros((3, rows, 4), table.dtype)
        all_scales[places] = scales
        whole[0, :first], whole[:, first:end] = matrices.reshape(-1, 4), table
        return positions, places, all_scales, whole

    def known_matrix_entries(self, matrices: Parameters, dtype: np.dtype) -> np.ndarray | None:
        """The entries before the parts', in NumPy, unless they are too far from unitary to use."""
        entries, drift = padded(matrices.known(dtype), self._first_part), 0.0
        for matrix in self._matrices:
            own = entries[matrix.positions].reshape([matrix.side] * (2 - matrix.diagonal))
            drift += float(unitarity_error(own[None], matrix.diagonal)[0])
            entries[matrix.positions] = (own.conj().T if matrix.op.inverted else own).ravel()
        return entries if drift <= tolerance(entries) / 2 else None

    def _matrix_entries(self, angles: jax.Array, matrices: jax.Array) -> jax.Array:
        sections = [matrices]
        for row, firsts in self._first_angles.items():
            own = take(angles, np.add.outer(firsts, np.arange(len(row.angles))))
            built = jax.vmap(lambda a, fn=row.matrix: jnp.asarray(fn(*a)))(own)
            sections.append(built.astype(matrices.dtype).reshape(-1))
        entries = jnp.concatenate(sections)
        if not any(matrix.op.inverted for matrix in self._matrices):
            return entries
        source, inverted = np.arange(len(entries)), np.zeros(len(entries), bool)
        for matrix in self._matrices:
            if matrix.op.inverted:
                source[matrix.positions] = matrix.positions.reshape(matrix.side, -1).T.ravel()
                inverted[matrix.positions] = True
        entries = take(entries, source)
        return jnp.where(inverted, entries.conj(), entries)

    def _stacks(self, entries: jax.Array) -> Iterator[tuple[list[_Matrix], np.ndarray, jax.Array]]:
        """The users' matrices of each size, where their entries lie, and those as one stack."""
        groups: dict[tuple[int, bool], list[_Matrix]] = defaultdict(list)
        for matrix in self._matrices:
            groups[matrix.side, matrix.diagonal].append(matrix)
        for (side, diagonal), group in groups.items():
            positions = np.stack([matrix.positions for matrix in group])
            stack = take(entries, positions)
            yield group, positions, stack if diagonal else stack.reshape(-1, side, side)

    def _unitary(self, entries: jax.Array) -> jax.Array:
        """Errors that each pass the check may add up, over gates or over a user's loop. Once they
        would matter, the nearest unitary matrices stand in, with the given ones' derivatives."""
        stacks = list(self._stacks(jax.lax.stop_gradient(entries)))
        drift = sum(unitarity_error(stack, group[0].diagonal).sum() for group, _, stack in stacks)
        places = np.argsort(np.concatenate([positions.ravel() for _, positions, _ in stacks]))

        def correction() -> jax.Array:
            steps = [nearer_unitary(stack, group[0].diagonal).ravel() for group, _, stack in stacks]
            return take(jnp.concatenate(steps), places)

        matters = drift > tolerance(entries) / 2
        return entries + jax.lax.cond(matters, correction, lambda: jnp.zeros_like(entries))

    def unitarity_faults(self, angles: jax.Array, matrices: jax.Array, limit: float) -> list[Fault]:
        if not self._matrices:
            return []
        return [
            Fault(
                unitarity_error(stack, group[0].diagonal),
                limit,
                functools.partial(_describe, tuple(group)),
            )
            for group, _, stack in self._stacks(self._matrix_entries(angles, matrices))
        ]


def part_entries(angles: jax.Array, table: Array) -> jax.Array:
    """From an angle for each part, and rows of its constants, cosines' and sines' factors."""
    constant, cosine, sine = jnp.asarray(table)
    cos, sin = (f(angles)[:, None].astype(table.dtype) for f in (jnp.cos, jnp.sin))
    return (constant + cosine * cos + sine * sin).reshape(-1)


def _describe(group: Sequence[_Matrix], index: int, error: float) -> str:
    name = f"{group[index].op.type.name} (gate {group[index].gate})"
    if group[index].op.type.takes is Takes.BITS:
        return f"{name} got a value that is not a bit. Give a 0 or a 1 for each wire."
    return not_unitary(name, error)


@functools.lru_cache(maxsize=64)
def blocks_of(qubits: int, operations: tuple[Operation, ...], first_gate: int = 0) -> Blocks:
    return Blocks(qubits, operations, first_gate)
