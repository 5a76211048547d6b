"""A circuit and its measurements without their numbers, as a key for the cache of `jit`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adjoint._tracing.regroup import is_eager

from ..._calls import measure
from ..._dispatch.backend import Backend
from ..._gates.circuit import Circuit
from ..._gates.gate import Gate, join
from ..._gates.parameters import Parameters
from ..._measure.measurements import Measurement
from ..._state.register import Register

Built = TypeVar("Built", covariant=True)


class Node(NamedTuple, Generic[Built]):
    """The call `make(*inputs, *settings)`. An input is a node, or the index of an array."""

    make: Callable[..., Built]
    inputs: tuple["Node[object] | int", ...] = ()
    settings: tuple[Hashable, ...] = ()

    @property
    def reads_arrays(self) -> bool:
        return any(not isinstance(x, Node) or x.reads_arrays for x in self.inputs)

    def build(self, arrays: Sequence[ArrayLike]) -> Built:
        inputs = (x.build(arrays) if isinstance(x, Node) else arrays[x] for x in self.inputs)
        return self.make(*inputs, *self.settings)


@functools.lru_cache(maxsize=64)
def _fixed_run(nodes: tuple[Node[Gate], ...]) -> Gate:
    return join([node.build(()) for node in nodes])


@dataclasses.dataclass(frozen=True)
class Template:
    num_wires: int
    gates: tuple[Node[Gate], ...]
    """Their angles are placeholders."""
    angle_arrays: tuple[int, ...]
    angle_order: tuple[int, ...]
    """Where each angle, in program order, is in those arrays when they are joined."""
    measurements: tuple[Node[Measurement], ...] = ()
    seed: int | None = None
    """The array that holds a random key's data."""
    batched: frozenset[int] = frozenset()
    """The arrays that lead with a batch axis."""
    has_functions: bool = False
    """Whether it calls the user's. What they close over may change, so each call traces them."""
    start: tuple[int, tuple[int, ...]] | None = None
    """The array that holds a density matrix to start from, and its wires."""

    @property
    def compiles_itself(self) -> bool:
        """Outside `jit`, circuits share their compiled programs."""
        return self.has_functions or is_eager()

    def gate(self, arrays: Sequence[ArrayLike]) -> Gate:
        # Unlike `with_angles`, this keeps constants in leaves of their own, so they cost nothing.
        is_fixed = not any(node.reads_arrays for node in self.gates)
        run = (
            _fixed_run(self.gates) if is_fixed else join([one.build(arrays) for one in self.gates])
        )
        angles = Parameters([arrays[i] for i in self.angle_arrays], np.array(self.angle_order, int))
        matrices = run._matrices if run._operations.are_unitary else run._matrices.without_repeats()
        return Gate(run._operations, angles, matrices, run._payloads)

    def __call__(self, arrays: Sequence[ArrayLike]) -> list[jax.Array]:
        """The result of each measurement."""
        if not self.batched:
            return self.unbatched(arrays)
        axes = [0 if index in self.batched else None for index in range(len(arrays))]
        return jax.vmap(self.unbatched, [axes])(list(arrays))

    def unbatched(self, arrays: Sequence[ArrayLike]) -> list[jax.Array]:
        key = None if self.seed is None else jax.random.key(arrays[self.seed])
        circuit = Circuit(self.num_wires, self.gate(arrays))
        wanted = [node.build(arrays) for node in self.measurements]
        return measure(circuit, wanted, key=key, initial_state=self._initial_state(arrays))

    def _initial_state(self, arrays: Sequence[ArrayLike]) -> jax.Array | None:
        """The wires that it was not given for start in 0."""
        if self.start is None:
            return None
        (slot, wires), count = self.start, self.num_wires
        both = Register(tuple(range(2 * count)), Backend())
        given = jnp.ravel(jnp.asarray(arrays[slot]) * 1.0)
        return both.prepare(given, [*wires, *(count + w for w in wires)]).reshape(2**count, -1)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.gates, self.angle_order, self.measurements))

    def __hash__(self) -> int:
        return self._hash
