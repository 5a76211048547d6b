"""Plans stages for the CPU: which wires a cache-sized tile spans, and which fill the SIMD lanes."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._base.bits import bits_of, mask_of
from .._gates.parts import Kind
from .._plan.blocks import BlockList
from .._plan.light_cone import plan_phases, without_swaps
from .._plan.passes import Pass, fuse_chains
from .._plan.stages import Footprint, Stage, plan_stages
from ._ordering import order_passes

# A tile of the state and one of the costate fill a 512 KiB L2 cache.
_TILE_BYTES = 256 << 10
# Tiles are gathered in contiguous runs of at least this length.
_RUN_BYTES = 512
# A state of more qubits than this is worth a second thread, and so a second tile.
_ONE_TILE_QUBITS = 13
# From here on a pass over the state takes long enough to pay for more planning.
_LARGE_FROM_QUBITS = 16
_MORE_QUBITS_IF_QUICK = 3
# Gathering and scattering a stage takes about as long as this many gates.
_GATHER_WORTH = 20


class TiledStage(NamedTuple):
    """See plan.h for the three masks."""

    inner: int
    lanes: int
    outer: int
    passes: list[Pass]


def _log2(value: int) -> int:
    return value.bit_length() - 1


@functools.lru_cache(maxsize=64)
def plan_tiles(
    blocks: BlockList,
    amplitude_bytes: int,
    vector_bytes: int,
    from_zero: bool,
    quick: bool = False,
) -> list[TiledStage]:
    """From |0...0>, a wire is 0 until a gate moves it, and tiles where it is 1 are left out.

    A `quick` plan is searched less, since it may run only once. On a state of one tile, a pass
    takes less time than finding it a better place would.
    """
    qubits = blocks.qubits
    tile_bits = min(qubits - (qubits > _ONE_TILE_QUBITS), _log2(_TILE_BYTES // amplitude_bytes))
    lane_bits = _log2(2 * vector_bytes // amplitude_bytes)
    if qubits < lane_bits + 3:
        lane_bits = 0
    run = (1 << min(qubits, _log2(_RUN_BYTES // amplitude_bytes))) - 1

    def fits(bits: int) -> bool:
        return bits.bit_count() <= tile_bits - lane_bits and (bits | run).bit_count() <= tile_bits

    as_given = quick and qubits <= _ONE_TILE_QUBITS
    passes = fuse_chains(
        without_swaps(blocks.blocks) if from_zero and not as_given else blocks.blocks
    )
    footprints = [Footprint(one.moves, one.support, one.moves, _worth(one)) for one in passes]
    large = qubits >= _LARGE_FROM_QUBITS + quick * _MORE_QUBITS_IF_QUICK
    plan = functools.partial(plan_stages, fits=fits, search=large)
    everything = (1 << qubits) - 1
    live = 0 if from_zero else everything
    stages = []
    for phase in plan_phases(footprints, plan, _cost, 2 * (large and from_zero)):
        for moved, members in phase:
            live |= moved
            own = [passes[member] for member in members]
            spare = bits_of(live & ~moved)[: max(tile_bits - moved.bit_count(), lane_bits)]
            spare += bits_of(everything & ~live)[: max(0, lane_bits - len(spare))]
            lanes = _choose_lanes(spare, lane_bits, own) if len(spare) >= lane_bits else 0
            inner = moved | mask_of(spare) & ~lanes
            # A table row should serve enough cells to pay for loading it.
            table_bits = max(2, min(7, inner.bit_count() - 3))
            ordered = own if as_given else order_passes(own, table_bits, lanes != 0, quick)
            stages.append(TiledStage(inner, lanes, live & ~inner & ~lanes, ordered))
    return stages


def _worth(one: Pass) -> float:
    """Diagonals run in any stage, so they should hardly sway the choice of its bits."""
    return 1.0 if one.moves else 0.1


def _cost(footprints: Sequence[Footprint], stages: list[Stage]) -> float:
    return sum(one.worth for one in footprints) + _GATHER_WORTH * len(stages)


def _choose_lanes(spare: list[int], count: int, passes: list[Pass]) -> int:
    """The lowest bits that control the fewest passes: a control in a lane idles half of them."""
    uses = Counter(
        bit
        for one in passes
        if one.kind != Kind.DIAGONAL and one.blocks[0].controls
        for bit in bits_of(one.blocks[0].controls)
    )
    return mask_of(sorted(spare, key=lambda bit: uses[bit])[:count])
