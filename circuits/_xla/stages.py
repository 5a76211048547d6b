"""Plans blocks for XLA: each stage is a few small matrices, on a few bits of the index."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.bits import bits_of, mask_of, packed
from .._plan.blocks import Block, BlockList, Undo
from .._plan.light_cone import plan_phases, without_swaps
from .._plan.stages import Footprint, Stage, plan_stages
from .layouts import LONGEST_WRITTEN_OUT, SAMPLES_FIRST, SAMPLES_LAST, Layout, Shape
from .matrices import Filling, Templates, tabulate
from .tuning import Sizes

WIDEST_FUSED = 5
# From here on a pass over the state takes long enough to pay for more planning and compiling.
LARGE_FROM_QUBITS = 17

Order = tuple[int, ...]
"""The bits of a flat state's index, from its highest place."""


@dataclasses.dataclass(frozen=True, eq=False)
class StageRun:
    """Consecutive stages of one shape.

    A stage sees the state as tiles. In a tile, the stage's selectors pick a matrix, its moved bits
    index the rows, and the lowest other bits the columns. So the lowest bits of one stage's order
    lie within a tile of the next, and a change of order uses whole cache lines.
    """

    shape: Shape
    orders: tuple[Order, ...]
    """How each stage sees the state. Bits that are left out are known to be 0."""
    controls: np.ndarray
    """A mask and value over the index, for a block with more controls than fit a stage."""
    blocks: tuple[list[Block], ...]
    templates: Templates
    filling: Filling
    entry_positions: np.ndarray
    """Where each stage's entries lie among all the entries. Spare places hold -1."""

    def stages_trained(self, trained: bytes) -> list[bool]:
        return [any(block.is_trained(trained) for block in own) for own in self.blocks]


class Plan(NamedTuple):
    qubits: int
    from_zero: bool
    sizes: Sizes
    layout: Layout
    runs: list[StageRun]
    undo: Undo


class _Placed(NamedTuple):
    moved: int
    selectors: int
    blocks: list[Block]


@functools.lru_cache(maxsize=64)
def plan_runs(blocks: BlockList, from_zero: bool, sizes: Sizes) -> Plan:
    qubits, large = blocks.qubits, blocks.qubits >= LARGE_FROM_QUBITS
    width, everything = width_for(blocks, sizes.width), (1 << qubits) - 1
    span = width + sizes.selectors
    layout: Layout = SAMPLES_LAST
    column_bits = sizes.column_bits
    if not sizes.samples_last:
        layout = SAMPLES_FIRST
    elif 2 ** max([width, *(b.moves.bit_count() for b in blocks.blocks)]) > LONGEST_WRITTEN_OUT:
        layout, column_bits = SAMPLES_FIRST, qubits
    ordered = without_swaps(blocks.blocks) if from_zero else blocks.blocks
    footprints = _footprints(ordered)
    plan = functools.partial(_plan_with_selectors, qubits, width, span, large)
    live = 0 if from_zero else everything
    runs = []
    for phase in plan_phases(
        footprints, plan, lambda _, stages: len(stages), 2 * (large and from_zero)
    ):
        live = _padded(
            functools.reduce(operator.or_, (s.bits for s in phase), live), width, everything
        )
        stages = [
            placed
            for _, members in phase
            for placed in _place([ordered[member] for member in members], width, span, live)
        ]
        for _, group in itertools.groupby(stages, functools.partial(_oversize, width, span)):
            runs.append(_run_of(list(group), live, column_bits))
    return Plan(qubits, from_zero, sizes, layout, runs, blocks.undo)


def plan_one_run(blocks: BlockList, from_zero: bool, sizes: Sizes) -> tuple[StageRun, int] | None:
    """Stages whose shape depends only on the qubits, and the most blocks that such a stage holds.
    `None` if a block is too wide for that.

    The plan may run only once, so it is made quickly: with no search, selectors or light cone.
    """
    if sizes.padded_width is None or any(len(b.bits) > sizes.padded_width for b in blocks.blocks):
        return None
    width, everything = min(blocks.qubits, sizes.padded_width), (1 << blocks.qubits) - 1
    ordered, depth = without_swaps(blocks.blocks) if from_zero else blocks.blocks, 4 * width
    planned = plan_stages(
        _footprints(ordered),
        lambda bits: bits.bit_count() <= width,
        search=False,
        most_members=depth,
    )
    stages = [
        placed
        for _, members in planned
        for placed in _place([ordered[member] for member in members], width, width, everything)
    ]
    idle = _Placed(_padded(0, width, everything), 0, [])
    return _run_of(stages or [idle], everything, sizes.column_bits), depth


def width_for(blocks: BlockList, least: int) -> int:
    """The bits that a stage moves: `least`, or more to fit the widest block that is fused."""
    widths = [len(b.bits) for b in blocks.blocks if len(b.bits) <= WIDEST_FUSED]
    return min(blocks.qubits, max([least, *widths]))


def most_blocks(span: int) -> int:
    """In a stage that holds `span` bits."""
    return min(32, 6 * span)


def _footprints(blocks: Sequence[Block]) -> list[Footprint]:
    # Every wire meets some stage anyway, so blocks on one wire should not sway the choice.
    return [
        Footprint(b.moves, b.support, b.support, 1.0 if b.support.bit_count() > 1 else 0.05)
        for b in blocks
    ]


def _plan_with_selectors(
    qubits: int, width: int, span: int, search: bool, footprints: Sequence[Footprint]
) -> list[Stage]:
    """Stages that move `width` bits and hold `span`. The planner sees each bit twice for that."""
    shift, held = qubits * (span > width), (1 << qubits) - 1

    def fits(bits: int) -> bool:
        return (bits >> shift).bit_count() <= width and (bits & held).bit_count() <= span

    doubled = [
        Footprint(moves | moves << shift, support | support << shift, needs | moves << shift, worth)
        for moves, support, needs, worth in footprints
    ]
    stages = plan_stages(doubled, fits, search=search, most_members=most_blocks(span))
    return [Stage(bits & held, members) for bits, members in stages]


def _place(blocks: list[Block], width: int, span: int, live: int) -> list[_Placed]:
    """One stage if they fit. Otherwise each stands alone, and leaves its controls to a mask."""
    moved = functools.reduce(operator.or_, (block.moves for block in blocks))
    held = functools.reduce(operator.or_, (block.support for block in blocks))
    if moved.bit_count() > width or held.bit_count() > span:
        if len(blocks) > 1:
            return [placed for block in blocks for placed in _place([block], width, span, live)]
        held = blocks[0].targets
    if moved or held.bit_count() <= span:
        moved = _padded(_padded(moved, width, held), width, live)
    return [_Placed(moved, held & ~moved, blocks)]


def _oversize(width: int, span: int, stage: _Placed) -> tuple[int, int] | None:
    """The counts of moved bits and of selectors, for a matrix or diagonal wider than a stage."""
    counts = stage.moved.bit_count(), stage.selectors.bit_count()
    return None if counts[0] == width and sum(counts) <= span else counts


def _padded(bits: int, width: int, among: int) -> int:
    """Filled up with the highest other bits, which are the cheapest to bring to the front."""
    others = bits_of(among & ~bits)[::-1]
    return bits | mask_of(others[: max(0, width - bits.bit_count())])


def _run_of(stages: list[_Placed], live: int, column_bits: int) -> StageRun:
    width = stages[0].moved.bit_count()
    count = max(stage.selectors.bit_count() for stage in stages)
    tile_bits = max(0, live.bit_count() - width - count - column_bits)
    orders, controls, held = [], [], []
    for moved, selectors, blocks in stages:
        selectors = _padded(selectors, count, live & ~moved)
        held.append([*bits_of(selectors)[::-1], *bits_of(moved)[::-1]])
        others = bits_of(live & ~moved & ~selectors)[::-1]
        orders.append((*others[:tile_bits], *held[-1], *others[tile_bits:]))
        masks = (blocks[0].controls, blocks[0].control_values) if blocks else (0, 0)
        controls.append([packed(mask & ~moved & ~selectors, orders[-1]) for mask in masks])
    columns = 2 ** (live.bit_count() - tile_bits - count - width)
    own = tuple(stage.blocks for stage in stages)
    return StageRun(
        (2**tile_bits, 2**count, 2**width, columns),
        tuple(orders),
        np.array(controls, np.int64),
        own,
        *tabulate(width, held, own),
    )
