"""Plans blocks for the kernel: which bits each stage keeps in a tile of shared memory."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._base.bits import bits_of, mask_of
from .._gates.parts import Form, Kind
from .._plan.blocks import Block, BlockList
from .._plan.light_cone import plan_phases, without_swaps
from .._plan.passes import Pass, fuse_chains
from .._plan.stages import Footprint, Stage, plan_stages
from ._geometry import Geometry
from ._steps import Step, plan_steps, worth

# From here on a pass over the state takes long enough to pay for more planning.
_LARGE_FROM_QUBITS = 22
_HURRY_QUBITS = 4
# By a count of instructions, an H100 runs about this many gates while it moves a stage's bytes.
_GATHER_WORTH = 14


class TiledStage(NamedTuple):
    """Masks of a state's index. A bit in neither `inner` nor `outer` is still 0."""

    inner: int
    outer: int
    fresh: int
    """The inner bits that were 0 until this stage."""
    steps: list[Step]


def free_matrices(blocks: BlockList, trained: bytes) -> frozenset[int]:
    """The first entries of trained blocks that a user gave. They need every entry's cotangent."""
    return frozenset(
        block.first_entry
        for block in blocks.blocks
        if block.is_trained(trained)
        and (
            block.inputs.start >= blocks.angle_count
            or (block.kind, block.form) == (Kind.PAIR, Form.GENERAL)
        )
    )


@functools.lru_cache(maxsize=64)
def plan_tiles(
    blocks: BlockList,
    geometry: Geometry,
    from_zero: bool,
    free: frozenset[int],
    hurried: bool = False,
) -> list[TiledStage]:
    """There is at least one stage. From |0...0>, a wire is not stored until a gate moves it.

    A `hurried` plan may run only once, so it is searched only where a stage takes much longer.
    """
    everything = (1 << blocks.qubits) - 1
    run = (1 << geometry.run_bits) - 1 & everything
    large = blocks.qubits >= _LARGE_FROM_QUBITS + _HURRY_QUBITS * hurried
    passes = _fused(without_swaps(blocks.blocks) if from_zero else blocks.blocks, free)
    footprints = [Footprint(one.moves, one.support, one.moves, worth(one)) for one in passes]
    plan = functools.partial(
        plan_stages, fits=lambda bits: (bits | run).bit_count() <= geometry.tile_bits, search=large
    )
    phases = plan_phases(footprints, plan, _cost, 2 * (large and from_zero))
    groups = [
        group
        for phase in phases
        for stage in phase
        for group in _within_sums([passes[member] for member in stage.members], geometry)
    ]
    live, stages = 0 if from_zero else everything, []
    for group in groups or [[]]:
        moved = mask_of({bit for one in group for bit in bits_of(one.moves)})
        inner = moved | mask_of(bits_of(live & ~moved)[: geometry.tile_bits - moved.bit_count()])
        steps = plan_steps(group, inner, geometry.register_bits, free, large)
        stages.append(TiledStage(inner, live & ~inner, moved & ~live, steps))
        live |= moved
    return stages


def widest_move(blocks: BlockList) -> int:
    """The most wires that one block needs in a tile."""
    return max((block.moves.bit_count() for block in blocks.blocks), default=0)


def _fused(blocks: Sequence[Block], free: frozenset[int]) -> list[Pass]:
    """An X joins a chain on its wire, as that of a Hadamard does. Alone it stays a flip."""
    as_pairs = {
        block: block._replace(kind=Kind.PAIR)
        for block in blocks
        if block.kind == Kind.FLIP and block.support.bit_count() == 1
    }
    flips = set(as_pairs.values())
    passes = fuse_chains((as_pairs.get(block, block) for block in blocks), free)
    for one in passes:
        if len(one.blocks) == 1 and one.blocks[0] in flips:
            one.kind = Kind.FLIP
    return passes


def _cost(footprints: Sequence[Footprint], stages: list[Stage]) -> float:
    return sum(one.worth for one in footprints) + _GATHER_WORTH * len(stages)


def _within_sums(passes: list[Pass], geometry: Geometry) -> Iterator[list[Pass]]:
    """Cuts a stage where its sums would outgrow shared memory, if all were trained."""
    start = sums = 0
    for place, one in enumerate(passes):
        sums += 4 * any(block.inputs for block in one.blocks)
        if sums > geometry.most_sums:
            yield passes[start:place]
            start, sums = place, 4
    yield passes[start:]
