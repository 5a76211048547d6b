"""Plans blocks for the kernel: which bits each stage keeps in a tile, and which are its lanes."""

import functools
from collections import Counter
from typing import NamedTuple

from .._blocks import Blocks, bits_of, mask_of
from .._parts import Kind
from .._planner import Footprint, plan_stages
from ._passes import Pass, fuse_chains, merge_diagonals

# A tile of the state and one of the costate fill half of a 512 KiB L2 cache.
_TILE_BYTES = 128 << 10
# Tiles are gathered in contiguous runs of at least this length.
_RUN_BYTES = 128
_SEARCH_FROM_QUBITS = 16


class TiledStage(NamedTuple):
    """See program.h for the three masks."""

    inner: int
    lanes: int
    outer: int
    passes: list[Pass]


def _log2(value: int) -> int:
    return value.bit_length() - 1


@functools.lru_cache(maxsize=64)
def plan_tiles(
    blocks: Blocks, amplitude_bytes: int, vector_bytes: int, from_zero: bool
) -> list[TiledStage]:
    """From |0...0>, a wire is 0 until a gate moves it, and tiles where it is 1 are left out."""
    qubits = blocks.qubits
    tile_bits = min(qubits, _log2(_TILE_BYTES // amplitude_bytes))
    lane_bits = _log2(2 * vector_bytes // amplitude_bytes)
    if qubits < lane_bits + 3:
        lane_bits = 0
    run = (1 << min(qubits, _log2(_RUN_BYTES // amplitude_bytes))) - 1

    def fits(bits: int) -> bool:
        return bits.bit_count() <= tile_bits - lane_bits and (bits | run).bit_count() <= tile_bits

    passes = fuse_chains(blocks.blocks)
    footprints = [Footprint(one.moves, one.support, one.moves, _worth(one)) for one in passes]
    everything = (1 << qubits) - 1
    live = 0 if from_zero else everything
    stages = []
    for moved, members in plan_stages(footprints, fits, search=qubits >= _SEARCH_FROM_QUBITS):
        live |= moved
        own = [passes[member] for member in members]
        spare = bits_of(everything & ~moved)
        own_lane_bits = lane_bits if len(spare) >= lane_bits else 0
        spare = spare[: max(tile_bits - moved.bit_count(), own_lane_bits)]
        lanes = _choose_lanes(spare, own_lane_bits, own)
        inner = moved | mask_of(spare) & ~lanes
        # A table row should serve enough cells to pay for loading it.
        table_bits = max(2, min(7, inner.bit_count() - 4))
        stages.append(
            TiledStage(inner, lanes, live & ~inner & ~lanes, merge_diagonals(own, table_bits))
        )
    return stages


def _worth(one: Pass) -> float:
    """Diagonals run in any stage, so they should not sway the choice of its bits."""
    return 1.0 if one.moves else 0.01


def _choose_lanes(spare: list[int], count: int, passes: list[Pass]) -> int:
    """The lowest bits that control the fewest passes: a control in a lane idles half of them."""
    uses = Counter(
        bit
        for one in passes
        if one.kind != Kind.DIAGONAL and one.blocks[0].controls
        for bit in bits_of(one.blocks[0].controls)
    )
    return mask_of(sorted(spare, key=lambda bit: uses[bit])[:count])
