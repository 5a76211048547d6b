"""Splits a state over a mesh: the highest bits of an amplitude's index choose its device."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from adjoint._parallel import check_mesh
from adjoint._trees import PyTree

from .bits import bits_of, packed, submasks


@dataclasses.dataclass(frozen=True)
class Devices:
    """All axes of the mesh count as one. Methods that move data run inside `shard_map`."""

    mesh: Mesh

    @classmethod
    def of(cls, mesh: Mesh, qubits: int) -> "Devices":
        check_mesh(mesh)
        if mesh.size & mesh.size - 1:
            raise ValueError(
                f"The mesh has {mesh.size} devices, but a state splits only over a power of two. "
                f"Use {2 ** (mesh.size.bit_length() - 1)} of them."
            )
        if 2 * mesh.size > 2**qubits:
            raise ValueError(
                f"A mesh of {mesh.size} devices is too large for a circuit of {qubits} wires: each "
                f"device needs a wire of its own. Use at most {2 ** (qubits - 1)}."
            )
        return cls(mesh)

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def bits(self) -> int:
        return self.count.bit_length() - 1

    @property
    def axes(self) -> tuple[Hashable, ...]:
        return self.mesh.axis_names

    @property
    def split(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    def index(self) -> jax.Array:
        return jax.lax.axis_index(self.axes)

    def sum(self, values: PyTree) -> PyTree:
        return jax.lax.psum(values, self.axes)

    def send(self, values: PyTree, to: Callable[[int], int]) -> PyTree:
        """Each device's values go to the device `to(its index)`."""
        pairs = [(device, to(device)) for device in range(self.count)]
        if all(source == target for source, target in pairs):
            return values
        return jax.lax.ppermute(values, self.axes, pairs)

    def trade(self, values: PyTree, mask: int) -> PyTree:
        """Swap values with the device whose index differs in the bits of `mask`."""
        return self.send(values, lambda device: device ^ mask)

    def all_to_all(self, rows: jax.Array, mask: int) -> jax.Array:
        """Swap the index of the rows with the bits of `mask` in the index of the device."""
        if mask == self.count - 1:
            return jax.lax.all_to_all(rows, self.axes, 0, 0)
        # Row by row, since JAX 0.10 cannot batch an all-to-all within groups of devices.
        own = packed(self.index(), bits_of(mask)[::-1])
        received = [self.trade(rows[own ^ n], flip) for n, flip in enumerate(submasks(mask))]
        return jnp.stack(received)[own ^ jnp.arange(len(rows), dtype=own.dtype)]

    def fold(self, steps: Sequence[Callable[[PyTree], PyTree]], carry: PyTree) -> PyTree:
        """The steps in turn. Outside a loop XLA would run them side by side, each on a shard."""
        if len(steps) == 1:
            return steps[0](carry)

        # The checkpoint keeps JAX from saving a copy of the state for each step.
        @jax.checkpoint
        def body(carry: PyTree, which: jax.Array) -> tuple[PyTree, None]:
            return jax.lax.switch(which, steps, carry), None

        return jax.lax.scan(body, carry, jnp.arange(len(steps)))[0]
