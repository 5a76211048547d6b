"""Writes planned stages as the records of src/plan.h."""

import enum
from collections.abc import Iterator, Sequence

from .._base.bits import bits_of, mask_of, submasks
from .._gates.parts import Form, Kind
from .._kernel.interface import GateSpec
from .._plan.passes import Pass
from ._geometry import Cells, Geometry, filled
from ._records import NONE, Encoded, Records, Sums
from ._steps import Renaming, Round, Wide
from ._tiling import TiledStage, free_matrices, plan_tiles

# A bit of the staged index that is never set. Wires that are still |0> stand there.
_ASLEEP = 63
# The side of a phase that multiplies by 1.
_UNCHANGED = 4

_Action = enum.IntEnum("_Action", "GENERAL REAL IMAGINARY FLIP PHASE", start=0)
_StepKind = enum.IntEnum("_StepKind", "ROUND LEVELS DENSE DIAGONAL", start=0)
_ACTIONS = {Form.REAL: _Action.REAL, Form.IMAGINARY: _Action.IMAGINARY}


def encode_forward(gates: GateSpec, geometry: Geometry, room: int | None = None) -> Encoded:
    """With `room`, the padded number of entries, the plan's sizes are padded too."""
    blocks = gates.blocks
    stages = plan_tiles(blocks, geometry, gates.from_zero, frozenset(), bool(room))
    writer = _Writer(Records(blocks.qubits, geometry, room), b"", backward=False)
    for stage in stages:
        writer.add_stage(stage)
    plan, sizes = writer.records.finish(0, writer.passes)
    asleep = (stages[-1].inner | stages[-1].outer).bit_count() < blocks.qubits
    return Encoded(plan, sizes._replace(clears=gates.from_zero if room else asleep))


def encode_backward(gates: GateSpec, geometry: Geometry, room: int | None = None) -> Encoded:
    """Unless the sweep must go back `to_start`, all before the first trained step is left out."""
    blocks, free = gates.blocks, free_matrices(gates.blocks, gates.trained)
    writer = _Writer(Records(blocks.qubits, geometry, room), gates.trained, backward=True)
    stages, started = [], gates.to_start
    for stage in plan_tiles(blocks, geometry, gates.from_zero, free, bool(room)):
        steps = []
        for step in stage.steps:
            if started := started or any(map(writer.is_trained, step.passes)):
                steps.append(step)
        if steps:
            stages.append(stage._replace(steps=steps))
    for stage in reversed(stages):
        writer.add_stage(stage)
    return writer.records.finish(geometry.most_sums, writer.passes)


class _Writer:
    """Holds what all stages share: the records, and the passes with their sums."""

    def __init__(self, records: Records, trained: bytes, backward: bool) -> None:
        self.records, self.trained, self.backward = records, trained, backward
        self.passes: list[Sequence[int]] = []
        self.total_count = 0

    def is_trained(self, one: Pass) -> bool:
        return any(block.is_trained(self.trained) for block in one.blocks)

    def add_pass(self, one: Pass) -> tuple[int, int]:
        """Its number, and its first sum among the whole plan's."""
        factors = [
            (block.first_entry, block.kind == Kind.DIAGONAL, block.is_trained(self.trained))
            for block in one.blocks
        ]
        total = NONE
        if self.is_trained(one):
            total, self.total_count = self.total_count, self.total_count + 4
        size = one.blocks[0].entry_count if one.kind == Kind.DIAGONAL else 0
        self.passes.append((self.records.add("IHH", factors), len(factors), size, total))
        return len(self.passes) - 1, total

    def add_stage(self, stage: TiledStage) -> None:
        _StageWriter(self, stage).add_launch()


class _StageWriter:
    def __init__(self, writer: _Writer, stage: TiledStage) -> None:
        self.writer, self.stage, self.geometry = writer, stage, writer.records.geometry
        self.width = self.geometry.padded(stage.inner.bit_count())
        self.tile = (1 << self.width) - 1
        self.cells = Cells(self.geometry, self.width)
        self.places = {bit: place for place, bit in enumerate(bits_of(stage.inner))}
        self.places |= {bit: place for place, bit in enumerate(bits_of(stage.outer), self.width)}
        self.first_total = writer.total_count
        self.sum_count = 4 * sum(
            writer.is_trained(one)
            for step in stage.steps
            if not (isinstance(step, Wide) and step.by_entry)
            for one in step.passes
        )
        # The cotangents of wide matrices follow the warps' sums, in a part's row.
        self.partial_count = self.sum_count
        self.matrices: list[Sequence[int]] = []

    def add_launch(self) -> None:
        stage, records = self.stage, self.writer.records
        steps = []
        for step in stage.steps[:: -1 if self.writer.backward else 1]:
            if isinstance(step, Renaming):
                (flip,) = step.one.blocks
                self.cells.flip(
                    *map(self._staged, (flip.targets, flip.controls, flip.control_values))
                )
            else:
                steps.append(self._round(step) if isinstance(step, Round) else self._wide(step))
        offsets = [1 << bit for bit in bits_of(stage.inner)]
        items = records.add("20I", steps), len(steps)
        matrices = records.add("3I", self.matrices)
        sums = Sums(self.sum_count, self.partial_count, self.first_total, matrices)
        records.add_launch(offsets, stage.outer, self._staged(stage.fresh), self.cells, items, sums)

    def _place(self, bit: int) -> int:
        return self.places.get(bit, _ASLEEP)

    def _staged(self, mask: int) -> int:
        return mask_of(set(map(self._place, bits_of(mask))))

    def _add_pass(self, one: Pass) -> tuple[int, int]:
        number, total = self.writer.add_pass(one)
        return number, NONE if total == NONE else total - self.first_total

    def _round(self, step: Round) -> list[int]:
        controls = phases = 0
        for one in step.passes:
            if one.kind == Kind.DIAGONAL:
                phases |= one.support
            else:
                controls |= one.blocks[0].controls
        controls, phases, needed = map(self._staged, (controls, phases, step.registers))
        # A control is best in a register, and worst within a warp. A phase is worst in a register.
        spare = sorted(
            bits_of(self.tile & ~needed), key=lambda b: (~phases >> b & 1, controls >> b & 1)
        )
        thread_bits = self.width - self.geometry.register_bits
        registers = bits_of(needed) + spare[thread_bits:]
        threads = sorted(spare[:thread_bits], key=lambda bit: controls >> bit & 1)
        held: list[Sequence[int]] = []
        uniform: list[Sequence[int]] = []
        for one in step.passes[:: -1 if self.writer.backward else 1]:
            if self._staged(one.support) & mask_of(registers):
                held += self._operations(one, registers)
            else:
                uniform += self._operations(one, registers)
        body = self.writer.records.add("QQII6B2x", held + uniform)
        layout = self.cells.layout(self.cells.across_banks(threads), registers)
        return [_StepKind.ROUND, body, len(held), len(uniform), *layout]

    def _operations(self, one: Pass, registers: list[int]) -> Iterator[Sequence[int]]:
        """One, except that a diagonal on two register bits takes two."""
        block, held = one.blocks[0], mask_of(registers)
        mask, value = self._staged(block.controls), self._staged(block.control_values)
        head = (
            mask & ~held,
            value & ~held,
            *((0, NONE) if one.kind == Kind.FLIP else self._add_pass(one)),
        )
        targets = [self._place(bit) for bit in block.bits]
        if one.kind != Kind.DIAGONAL:
            action = _Action.FLIP if one.kind == Kind.FLIP else _ACTIONS.get(one.form, 0)
            yield *head, *_on_pairs(action, registers, targets[0], mask, value), 0, 0, 0, 0
            return
        weights = {
            bit: 1 << place for place, bit in enumerate(reversed(targets)) if held >> bit & 1
        }
        choosers = [_ASLEEP if bit in weights else bit for bit in [_ASLEEP, _ASLEEP, *targets][-2:]]
        if weights:
            bit, weight = weights.popitem()
            for other in submasks(mask_of(weights)):
                side = sum(weights[b] for b in bits_of(other))
                pairs = _on_pairs(
                    _Action.PHASE, registers, bit, mask | mask_of(weights), value | other
                )
                yield *head, *pairs, *choosers, side, side | weight
        elif mask & held:
            bit = bits_of(mask & held)[0]
            sides = (_UNCHANGED, 0) if value >> bit & 1 else (0, _UNCHANGED)
            yield *head, *_on_pairs(_Action.PHASE, registers, bit, mask, value), *choosers, *sides
        else:
            yield *head, 0, 0, *choosers, 0, 0

    def _wide(self, step: Wide) -> list[int]:
        block, cell = step.one.blocks[0], self.cells.vector
        mask, value = self._staged(block.controls), self._staged(block.control_values)
        free = self.cells.across_banks(bits_of(self.tile & ~self._staged(block.support)))
        targets = list(enumerate(map(self._place, reversed(block.bits))))
        inner = [(place, bit) for place, bit in targets if bit < self.width]
        outer = [(place, bit) for place, bit in targets if bit >= self.width]
        if step.by_entry:
            kind = _StepKind.DIAGONAL if block.kind == Kind.DIAGONAL else _StepKind.DENSE
            first, first_sum = block.first_entry, NONE
            if self.writer.is_trained(step.one):
                first_sum = self.partial_count
                self.partial_count += 2 * block.entry_count
                self.matrices.append((first_sum, self.partial_count, first))
            moves = [1 << bit for _, bit in inner]
        else:
            kind, (first, first_sum) = _StepKind.LEVELS, self._add_pass(step.one)
            moves = [self._staged(block.targets)]
        along_diagonal = 2 ** len(targets) + 1 if kind == _StepKind.DENSE else 1
        record = (
            *(mask & ~self.tile, value & ~self.tile, first, first_sum),
            self.cells.base ^ cell(value & self.tile | self._staged(block.level)),
            *(len(free), len(inner), len(outer)),
            *filled([cell(index) for index in [1 << bit for bit in free] + moves], 16),
            *filled([0] * len(free) + [along_diagonal << place for place, _ in inner], 16),
            *filled([bit for _, bit in outer], 32),
            *filled([place for place, _ in outer], 32),
        )
        return filled([kind, self.writer.records.add("QQIII3Bx32I64B", [record])], 20)


def _on_pairs(
    action: int, registers: list[int], bit: int, mask: int, value: int
) -> tuple[int, int]:
    """An operation's code, and the pairs along `bit` whose other register bits meet a condition."""
    pairs = 1
    for place, other in enumerate(other for other in registers if other != bit):
        above = pairs << (1 << place)
        if not mask >> other & 1:
            pairs |= above
        elif value >> other & 1:
            pairs = above
    return 4 * action + registers.index(bit), pairs
