"""A run of gates as a segment of the engine, on any back end."""

import dataclasses
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree, fill_zeros, pull_back

from .._base.arrays import Array
from .._base.checks import Fault, tolerance
from .._dispatch.backend import Backend, Load
from .._dispatch.gates import apply_gates, undo_gates
from .._dispatch.plans import PackedPlans
from .._gates.parameters import Parameters
from .._kernel.interface import GateSpec
from .._plan.blocks import GateBlocks, part_entries

_Flat = TypeVar("_Flat", jax.Array, np.ndarray)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedBlocks:
    """Stands in for a `GateBlocks` outside `jit`. It is all data, and is already planned."""

    scales: Array
    table: Array
    """These two have a row for each angle, as `part_entries` takes them."""
    plans: PackedPlans
    qubits: int = dataclasses.field(metadata={"static": True})
    is_deep: bool = dataclasses.field(metadata={"static": True})
    """Whether the circuit is long enough for its rounding errors to need a check."""
    matrix_count = 0

    @property
    def angle_count(self) -> int:
        return len(self.scales)

    def entries(self, angles: jax.Array, matrices: jax.Array) -> jax.Array:
        return part_entries(angles * self.scales, self.table)

    def unitarity_faults(self, angles: jax.Array, matrices: jax.Array, limit: float) -> list[Fault]:
        """Its matrices were checked before they went into the table."""
        return []


class GateRun(Segment):
    """Takes a flat state, or `None` for |0...0>. Backward, it undoes the gates one by one."""

    angles: Parameters
    matrices: Parameters
    first_angle: int = eqx.field(static=True)
    first_matrix: int = eqx.field(static=True)
    """`angles` and `matrices` are a whole circuit's. This run's numbers start at these places."""
    blocks: GateBlocks | PaddedBlocks
    dtype: np.dtype = eqx.field(static=True)
    backend: Backend = eqx.field(static=True)
    from_zero: bool = eqx.field(static=True)

    def _own(self, angles: _Flat, matrices: _Flat) -> tuple[_Flat, _Flat]:
        return (
            angles[self.first_angle : self.first_angle + self.blocks.angle_count],
            matrices[self.first_matrix : self.first_matrix + self.blocks.matrix_count],
        )

    def _inputs(self) -> tuple[jax.Array, jax.Array]:
        return self._own(
            self.angles.flat(jnp.finfo(self.dtype).dtype), self.matrices.flat(self.dtype)
        )

    def _gates(self, trained: bytes = b"", to_start: bool = False) -> GateSpec | PackedPlans:
        if isinstance(self.blocks, PaddedBlocks):
            return self.blocks.plans
        return GateSpec(self.blocks, self.dtype, self.from_zero, trained, to_start)

    def entries(self) -> jax.Array:
        return self.blocks.entries(*self._inputs())

    def faults(self) -> list[Fault]:
        limit = tolerance(self.dtype, *self.angles.pieces, *self.matrices.pieces)
        return self.blocks.unitarity_faults(*self._inputs(), limit)

    def run(self, y: PyTree) -> tuple[PyTree, PyTree]:
        return apply_gates(self.backend, self.blocks.qubits, self._gates(), self.entries(), y), None

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        load = Load(self.blocks.qubits, self.dtype, costates=1)
        self.backend.check_fits(load, "The gradient of this circuit")
        return *self.run(y), None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        flags, to_start = wanted.parameters, wanted.state and not self.from_zero
        own = self._own(self.angles.spread(flags.angles), self.matrices.spread(flags.matrices))
        trained = np.concatenate(own).tobytes()
        if not to_start and 1 not in trained:
            return None, None, None
        gates, costate = self._gates(trained, to_start), fill_zeros(y_out, y_out_bar)
        y, y_bar, entries_bar = undo_gates(
            self.backend, gates, to_start, self.entries(), y_out, costate
        )
        (self_bar,) = pull_back(GateRun.entries, (self,), (flags,), entries_bar)
        return (y, y_bar, self_bar) if to_start else (None, None, self_bar)
