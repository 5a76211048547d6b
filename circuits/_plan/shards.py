"""Plans gates for a state that is split over devices.

The plan alternates runs of gates that need no communication with exchanges of data between devices.
Only a gate's targets must lie within one device's shard. If a control or a diagonal is on a wire
that indexes the devices, each device just uses the matrix entries for its own value of that wire.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.bits import bits_of, mask_of
from .._base.devices import Devices
from .._gates.parts import Form, Kind
from .blocks import Block, BlockList, GateBlocks
from .stages import Footprint, plan_stages

DeviceBits = tuple[int, ...]
"""The bits that index the devices, from the highest. The local bits keep their usual order."""

# Among a device's entries, these two come after the circuit's own.
_ZERO, _ONE = -2, -1


class LocalRun(NamedTuple):
    device_bits: DeviceBits
    blocks: list[Block]


def usual_device_bits(qubits: int, mesh_bits: int) -> DeviceBits:
    return tuple(range(qubits - 1, qubits - 1 - mesh_bits, -1))


@functools.lru_cache(maxsize=64)
def plan_local_runs(blocks: BlockList, mesh_bits: int) -> list[LocalRun]:
    """Planned from the end, where the device bits must be the usual ones. |0...0> suits any."""
    local_bits = blocks.qubits - mesh_bits
    if (widest := max((b.moves.bit_count() for b in blocks.blocks), default=0)) > local_bits:
        raise ValueError(
            f"A mesh of {2**mesh_bits} devices is too large for this circuit: it leaves each "
            f"device {local_bits} of the {blocks.qubits} wires, and a gate needs {widest}. "
            f"Use at most {2 ** (blocks.qubits - widest)}."
        )
    backward = blocks.blocks[::-1]
    stages = plan_stages(
        [Footprint(block.moves, block.support, block.moves) for block in backward],
        lambda bits: bits.bit_count() <= local_bits,
        search=True,
        first=(1 << local_bits) - 1,
    )
    device_bits, runs = usual_device_bits(blocks.qubits, mesh_bits), []
    for number, (needed, members) in enumerate(stages):
        free = bits_of((1 << blocks.qubits) - 1 & ~needed & ~mask_of(device_bits))
        # Send away the bits that are needed again last.
        free.sort(key=lambda bit: [*(s.bits >> bit & 1 for s in stages[number:]), 1].index(1))
        device_bits = tuple(free.pop() if needed >> bit & 1 else bit for bit in device_bits)
        runs.append(LocalRun(device_bits, [backward[member] for member in reversed(members)]))
    return runs[::-1]


class ShardBlocks(GateBlocks):
    """A run as one device sees it."""

    def __init__(self, whole: GateBlocks, run: LocalRun, devices: Devices) -> None:
        self._whole, self._devices = whole, devices
        self.angle_count, self.matrix_count = whole.angle_count, whole.matrix_count
        local = bits_of((1 << whole.qubits) - 1 & ~mask_of(run.device_bits))
        self._places = {bit: place for place, bit in enumerate(local)}
        # The part of the index that each device stands for.
        self._origins = np.zeros((devices.count, 1), np.int64)
        for place, bit in enumerate(reversed(run.device_bits)):
            self._origins |= (np.arange(devices.count)[:, None] >> place & 1) << bit
        self._choices: list[np.ndarray] = []
        self.qubits, self.entry_count = len(local), whole.entry_count
        self.blocks = [self._localised(block, mask_of(run.device_bits)) for block in run.blocks]

    def _localised(self, block: Block, shared: int) -> Block:
        if block.support & shared:
            self._choices.append(self._choose_entries(block, shared))
            block = block._replace(
                kind=Kind.PAIR if block.kind == Kind.FLIP else block.kind,
                form=Form.GENERAL if block.kind == Kind.FLIP else block.form,
                first_entry=self.entry_count,
            )
            self.entry_count += self._choices[-1].shape[1]
        return block.moved(self._places.get)

    def _choose_entries(self, block: Block, shared: int) -> np.ndarray:
        """For each device, where the entries of its version of the block lie."""
        if block.kind == Kind.DIAGONAL:
            own = np.zeros_like(self._origins)
            for bit in block.bits:
                if shared >> bit & 1:
                    own = 2 * own + (self._origins >> bit & 1)
                else:
                    own = (2 * own[:, :, None] + np.arange(2)).reshape(len(own), -1)
            identity = np.array(_ONE)
        else:
            own = np.arange(block.entry_count)[None]
            identity = np.where(np.eye(round(block.entry_count**0.5)).ravel(), _ONE, _ZERO)
        active = (self._origins ^ block.control_values) & block.controls & shared == 0
        return np.where(active, block.first_entry + own, identity)

    def entries(self, angles: jax.Array, matrices: jax.Array) -> jax.Array:
        common = self._whole.entries(angles, matrices)
        if not self._choices:
            return common
        chosen = jnp.asarray(np.concatenate(self._choices, axis=1), jnp.int32)[
            self._devices.index()
        ]
        padded = jnp.concatenate([common, jnp.arange(2).astype(common.dtype)])
        return jnp.concatenate([common, padded[chosen]])


@functools.lru_cache(maxsize=64)
def shard_blocks(blocks: GateBlocks, devices: Devices) -> Sequence[tuple[DeviceBits, ShardBlocks]]:
    runs = plan_local_runs(blocks, devices.bits)
    return [(run.device_bits, ShardBlocks(blocks, run, devices)) for run in runs]
