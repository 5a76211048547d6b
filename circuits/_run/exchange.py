"""The segment that moves amplitudes between devices, so that other wires become local to each."""

import equinox as eqx
import jax

from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree

from .._base.bits import bits_of, mask_of
from .._base.devices import Devices
from .._base.indexing import leading, reorder
from .._plan.shards import DeviceBits


class Exchange(Segment):
    """Trading `k` wires is an all-to-all, in which a device sends all but `2^-k` of its shard."""

    before: DeviceBits = eqx.field(static=True)
    after: DeviceBits = eqx.field(static=True)
    qubits: int = eqx.field(static=True)
    devices: Devices = eqx.field(static=True)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        return self._move(self.before, self.after, y), None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        y, y_bar = jax.tree.map(
            lambda x: self._move(self.after, self.before, x), (y_out, y_out_bar)
        )
        return y, y_bar, None

    def _move(self, old: DeviceBits, new: DeviceBits, shard: jax.Array) -> jax.Array:
        arriving = [bit for bit in old if bit not in new]
        leaving = [bit for bit in new if bit not in old]
        if arriving:
            before, after = (
                leading(device_bits, self.qubits)[len(device_bits) :] for device_bits in (old, new)
            )
            staying = [bit for bit in before if bit not in leaving]
            rows = reorder(shard, before, leaving + staying).reshape(2 ** len(leaving), -1)
            traded = mask_of(len(old) - 1 - old.index(bit) for bit in arriving)
            rows = self.devices.all_to_all(rows, traded)
            shard = reorder(rows.reshape(-1), arriving + staying, after)
        now = [leaving[arriving.index(bit)] if bit in arriving else bit for bit in old][::-1]
        places = [new[::-1].index(bit) for bit in now]
        return self.devices.send(shard, lambda device: mask_of(places[i] for i in bits_of(device)))
