"""A bound on the memory that XLA takes for a call, from shapes alone.

The factors are rounded up from XLA's own buffer assignments, for a CPU and for an H100.
"""

from typing import NamedTuple

import numpy as np

from .._plan.blocks import BlockList
from .stages import WIDEST_FUSED, most_blocks, width_for
from .tuning import Tuning

# Building a stage's matrices, and pulling their cotangent back, holds this many times their size.
_MATRIX_COPIES = 8


class Load(NamedTuple):
    """What a run of gates works on at one time."""

    qubits: int
    dtype: np.dtype
    states: int = 1
    costates: int = 0
    """These two count over all samples, with their tangents."""
    samples: int = 1
    shared: bool = False
    """Whether one set of matrices serves all samples."""
    order: int = 0
    """How many times tangents have been taken."""
    entries: int = 0
    """The numbers in one sample's blocks."""
    blocks: BlockList | None = None
    """`None` if they are not known."""
    has_channels: bool = False


def memory_needed(tuning: Tuning, load: Load, measured: int) -> tuple[int, int]:
    """The statevectors, and the bytes beside them. Measurements take `measured` vectors for each
    state, and as many again for their cotangents."""
    sets = 1 if load.shared else max(load.samples, 1)
    sizes, vectors = tuning(load.qubits, sets), max(load.states, load.costates)
    spare = sizes.spare_states + (2 * (measured + load.order) if load.costates else measured)
    states = 2 * (load.states + load.costates) + vectors * spare

    if load.blocks is None:
        width, longest = min(load.qubits, sizes.padded_width or sizes.width), 0
    else:
        width = width_for(load.blocks, sizes.width)
        fused = (block for block in load.blocks.blocks if len(block.bits) <= WIDEST_FUSED)
        longest = max((block.entry_count for block in fused), default=0)
    span = width + sizes.selectors
    stage = most_blocks(span) * max(2**width, longest) << span
    of_one_set = _MATRIX_COPIES * (max(sizes.built_at_once, stage) + load.entries)
    # A library's product takes a copy of the matrix for each vector.
    numbers = of_one_set * sets * -(-vectors // max(load.samples, 1)) + (vectors << 2 * width)
    return states, numbers * load.dtype.itemsize + sizes.workspace_bytes
