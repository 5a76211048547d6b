"""`Circuit`: gates on a fixed number of wires, as an immutable pytree."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp

from .._base.arrays import Numbers
from .._base.checks import Wires, check_angles, check_wires_exist, is_integer
from .diagram import draw
from .gate import Gate, Gates, join
from .noise_model import NoiseRule, with_noise
from .parameters import Parameters
from .table import Takes


class _Printer(Protocol):
    """IPython's."""

    def text(self, text: str, /) -> None: ...


@jax.tree_util.register_pytree_node_class
class Circuit:
    """A sequence of gates on the wires 0 to `num_wires - 1`. Wire 0 is the most significant bit.

    `gates` is a list of gates, which may hold further lists and circuits. A circuit only describes
    the gates: pass it to `expval`, `probs` or `measure` to run it.

    A circuit is immutable, and is a JAX pytree, so it can be an argument of `jit` or `grad`. Its
    leaves are its angles, matrices, noise rates, prepared states and pulse parameters.
    """

    __slots__ = ("_gates", "_num_wires")

    def __init__(self, num_wires: int, gates: Gates = ()) -> None:
        if not is_integer(num_wires) or num_wires < 1:
            raise ValueError(f"A circuit cannot have {num_wires!r} wires. Give a positive integer.")
        self._num_wires = int(num_wires)
        self._gates = join(gates)
        self._check(0)

    def _check(self, first: int) -> None:
        """The gates from `first` on."""
        operations = self._gates._operations
        for index, op in enumerate(operations[first:], first):
            wires = op.all_wires
            if wires and max(wires) >= self._num_wires:
                check_wires_exist(f"{op.type.name} (gate {index})", wires, self._num_wires)
            if not op.type.prepares:
                continue
            if late := {w for earlier in operations[:index] for w in earlier.all_wires} & {*wires}:
                raise ValueError(
                    f"{op.type.name} (gate {index}) sets wire {min(late)}, which an earlier gate "
                    "has used. Move it to the start."
                )

    def tree_flatten(self) -> tuple[tuple[Gate], int]:
        return (self._gates,), self._num_wires

    @classmethod
    def tree_unflatten(cls, num_wires: int, children: Sequence[Gate]) -> "Circuit":
        circuit = object.__new__(cls)
        circuit._num_wires, (circuit._gates,) = num_wires, children
        return circuit

    @property
    def num_wires(self) -> int:
        return self._num_wires

    @property
    def gates(self) -> tuple[Gate, ...]:
        """The gates one by one, each with its `name`, `wires` and `parameters`.

        Pass a slice or a selection of them to `Circuit` to build a part of this circuit.
        """
        return self._gates._split()

    @property
    def angles(self) -> jax.Array:
        """The angles of all the gates, in order, as one flat array."""
        return self._gates._angles.flat()

    @property
    def matrices(self) -> list[jax.Array]:
        """The array of each `QubitUnitary` and `DiagonalQubitUnitary`, in program order."""
        numbers, start, found = self._gates._matrices, 0, []
        flat = numbers.flat()
        # Each in its own precision: a check would hold a widened one to digits that it lacks.
        is_single = numbers.spread(jax.tree.map(lambda x: jnp.finfo(x.dtype).bits < 64, numbers))
        single = jnp.complex64 if jnp.iscomplexobj(flat) else jnp.float32
        for op in self._gates._operations:
            if op.type.takes in (Takes.MATRIX, Takes.DIAGONAL):
                side = 2 ** len(op.wires)
                shape = (side,) if op.matrix_size == side else (side, side)
                matrix = flat[start : start + op.matrix_size].reshape(shape)
                found.append(matrix.astype(single) if is_single[start] else matrix)
            start += op.matrix_size
        return found

    def with_angles(self, angles: Numbers) -> "Circuit":
        """A copy with new `angles`. For a long circuit, this is much faster than rebuilding it."""
        values, gates = check_angles("with_angles", angles), self._gates
        if jnp.shape(values) != (count := gates._angles.size,):
            raise ValueError(
                f"with_angles got shape {jnp.shape(values)}, but the circuit has {count} angles. "
                "Pass them as one flat array, and use jax.vmap for a batch."
            )
        rebound = Gate(gates._operations, Parameters([values]), gates._matrices, gates._payloads)
        return Circuit.tree_unflatten(self._num_wires, [rebound])

    def with_noise(self, rule: NoiseRule) -> "Circuit":
        """A copy in which each of `gates` is followed by `rule(gate)`: a channel, a list of them,
        or `None`. The noise of a gate under `When` acts only when that gate does."""
        return Circuit(self._num_wires, with_noise(self._gates, rule))

    def inverse(self) -> "Circuit":
        """The circuit that undoes this one."""
        return Circuit(self._num_wires, self._gates.inverse())

    def controlled(self, wires: Wires, values: Sequence[int] | None = None) -> Gate:
        """The whole circuit as a controlled gate, which acts only where `wires` hold `values`."""
        return self._gates.controlled(wires, values)

    def __add__(self, other: Gates) -> "Circuit":
        if isinstance(other, Circuit) and other.num_wires != self.num_wires:
            raise ValueError(
                f"Cannot join circuits of {self.num_wires} and {other.num_wires} wires. "
                "Put both in Circuit(num_wires, [first, second])."
            )
        longer = Circuit.tree_unflatten(self._num_wires, [join([self._gates, other])])
        longer._check(len(self))
        return longer

    def __len__(self) -> int:
        return len(self._gates._operations)

    def __repr__(self) -> str:
        return f"<Circuit of {len(self)} gates on {self._num_wires} wires>"

    def __str__(self) -> str:
        return draw(self._num_wires, self._gates)

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        printer.text(str(self))
