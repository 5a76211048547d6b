"""`Gate`: one or more gates. Their types and wires are static, and their numbers are leaves."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import jax
import numpy as np

from adjoint._trees import PyTree

from .._base.checks import Wires, check_bits, check_wires
from .parameters import Parameters
from .table import GateType, Option, Takes

DISSIPATIVE = "dissipative"
"""The option of an `Evolve` that has dissipators."""
_CHANNELS = Takes.RATES, Takes.KRAUS, Takes.COLLAPSE


class Operation(NamedTuple):
    """All about one gate that is fixed when a circuit is compiled."""

    type: GateType
    wires: tuple[int, ...]
    option: Option = None
    """A Pauli word, a dimension or some bits, for the types that need one."""
    controls: tuple[tuple[int, int], ...] = ()
    inverted: bool = False
    conditions: tuple[tuple[Any, int], ...] = ()
    """The outcomes that it needs, with their values. Once placed, wires stand for them."""

    @property
    def is_unitary(self) -> bool:
        return self.type.takes not in _CHANNELS and self.option != DISSIPATIVE

    @property
    def outcome(self) -> str | None:
        """The name of a measurement's result."""
        return self._measurement[0]

    @property
    def postselect(self) -> int | None:
        return self._measurement[1]

    @property
    def _measurement(self) -> tuple[Any, ...]:
        measures = self.type.takes is Takes.COLLAPSE and isinstance(self.option, tuple)
        return cast(tuple, self.option) if measures else (None, None)

    @property
    def all_wires(self) -> tuple[int, ...]:
        return (*(wire for wire, _ in self.controls), *self.wires) if self.controls else self.wires

    @property
    def matrix_size(self) -> int:
        """How many numbers it holds among its gate's `matrices`."""
        if self.type.takes is Takes.MATRIX:
            return 4 ** len(self.wires)
        if self.type.takes is Takes.DIAGONAL:
            return 2 ** len(self.wires)
        if self.type.takes is Takes.BITS and self.option is None:
            return 4 * len(self.wires)
        if self.type.takes is Takes.KRAUS:
            return cast(int, self.option) * 4 ** len(self.wires)
        return len(self.type.rates)


class Operations(tuple[Operation, ...]):
    """A tuple that is hashed once: `jit` hashes it on every call, and circuits are long."""

    def __hash__(self) -> int:
        if "_hash" not in vars(self):
            self._hash = super().__hash__()
        return self._hash

    @functools.cached_property
    def has_functions(self) -> bool:
        """Whether a user's function gives any gate's matrix, or its pulse."""
        return any(op.type.matrix is not None or op.type.takes is Takes.PULSE for op in self)

    @functools.cached_property
    def are_unitary(self) -> bool:
        """Whether they keep a state pure, and depend on no measurement."""
        return all(op.is_unitary and not op.conditions for op in self)

    @functools.cached_property
    def angle_count(self) -> int:
        return sum(len(op.type.angles) for op in self)

    @functools.cached_property
    def matrix_size(self) -> int:
        return sum(op.matrix_size for op in self)


@jax.tree_util.register_pytree_node_class
class Gate:
    """One gate, or several in a row. `RX`, `CNOT`, `layer` and the like each return one."""

    __slots__ = ("_angles", "_matrices", "_operations", "_payloads")

    def __init__(
        self,
        operations: Sequence[Operation],
        angles: Parameters | None = None,
        matrices: Parameters | None = None,
        payloads: Sequence[PyTree] = (),
    ) -> None:
        self._operations = (
            operations if isinstance(operations, Operations) else Operations(operations)
        )
        self._angles = angles or _EMPTY
        self._matrices = matrices or _EMPTY
        self._payloads = tuple(payloads)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Sequence[Operation]]:
        children = self._angles, self._matrices
        vectors = [x.as_leaves() if isinstance(x, Parameters) else x for x in children]
        return (*vectors, self._payloads), self._operations

    @classmethod
    def tree_unflatten(cls, operations: Operations, children: Sequence[PyTree]) -> "Gate":
        return cls(operations, *children)

    def __repr__(self) -> str:
        shown = [f"{op.type.name}(wires={list(op.all_wires)})" for op in self._operations[:4]]
        return f"<Gate {', '.join(shown)}{', ...' * (len(self._operations) > 4)}>"

    @property
    def name(self) -> str:
        """Its name in PennyLane, such as `"RX"`, or `"C(Adjoint(RX))"` with both modifiers."""
        op = self._only("name")
        name = f"Adjoint({op.type.name})" if op.inverted else op.type.name
        return f"C({name})" if op.controls else name

    @property
    def wires(self) -> tuple[int, ...]:
        """The wires that it acts on, in order. Any controls added by `controlled` come first."""
        return tuple(dict.fromkeys(wire for op in self._operations for wire in op.all_wires))

    @property
    def control_values(self) -> tuple[int, ...]:
        """The value, 0 or 1, that each control added by `controlled` must hold."""
        return tuple(value for _, value in self._only("control_values").controls)

    @property
    def conditions(self) -> dict[str, int]:
        """The outcomes that `When` made it depend on, with the value that each must have."""
        return dict(self._only("conditions").conditions)

    @property
    def parameters(self) -> tuple[PyTree, ...]:
        """The arguments that it was made with, apart from its wires.

        The angles come first, and then any Pauli word, dimension, bits, matrix or state. For
        `Evolve`, these are its two times. A channel's rates are here, and are not angles.
        """
        op = self._only("parameters")
        if op.type.takes is Takes.PULSE:
            return self._payloads[0].t0, self._payloads[0].t1
        if op.type.takes is Takes.RATES:
            return (*([] if op.option is None else [op.option]), *self._matrices.values().real)
        if op.type.takes is Takes.KRAUS:
            return (self._matrices.values().reshape(-1, *[2 ** len(op.wires)] * 2),)
        if op.outcome is not None:
            return op.outcome, op.postselect
        given = [*self._angles.values(), *self._payloads]
        if op.matrix_size:
            numbers, side = self._matrices.values(), 2 ** len(op.wires)
            is_bits, is_square = op.type.takes is Takes.BITS, op.type.takes is Takes.MATRIX
            given.append(
                numbers[1::4] if is_bits else numbers.reshape(side, side) if is_square else numbers
            )
        return (*given, *([] if op.option is None else [op.option]))

    def _only(self, wanted: str) -> Operation:
        if len(self._operations) != 1:
            raise AttributeError(
                f"This is a run of {len(self._operations)} gates, so it has no {wanted} of its "
                "own. Put it in a Circuit, and read that of each of its .gates."
            )
        return self._operations[0]

    def _split(self) -> tuple["Gate", ...]:
        operations, payloads = self._operations, iter(self._payloads)
        angles = self._angles.split([len(op.type.angles) for op in operations])
        matrices = self._matrices.split([op.matrix_size for op in operations])
        return tuple(
            Gate([op], own_angles, own_matrices, [next(payloads)] if op.type.has_payload else ())
            for op, own_angles, own_matrices in zip(operations, angles, matrices, strict=True)
        )

    def inverse(self) -> "Gate":
        """The inverse gate, like `qml.adjoint`. Its angles keep their signs."""
        self._require_unitary("inverted")
        operations = self._operations
        return Gate(
            [op._replace(inverted=not op.inverted) for op in reversed(operations)],
            self._angles.reordered(_runs_reversed([len(op.type.angles) for op in operations])),
            self._matrices.reordered(_runs_reversed([op.matrix_size for op in operations])),
            self._payloads[::-1],
        )

    def controlled(self, wires: Wires, values: Sequence[int] | None = None) -> "Gate":
        """Like `qml.ctrl`: the gate acts only where `wires` hold `values`, by default all ones."""
        self._require_unitary("controlled")
        wires = check_wires("A control", wires)
        values = check_bits(
            "Control values", [1] * len(wires) if values is None else values, len(wires)
        )
        for op in self._operations:
            if shared := set(wires) & set(op.all_wires):
                raise ValueError(
                    f"Wire {min(shared)} cannot control {op.type.name}, which already acts on it. "
                    "Choose another control."
                )
        controls = tuple(zip(wires, values, strict=True))
        operations = [op._replace(controls=controls + op.controls) for op in self._operations]
        return Gate(operations, self._angles, self._matrices, self._payloads)

    def _taking(self, kind: Takes) -> list[tuple[Operation, PyTree]]:
        """The operations that take a state, or those that take a pulse, each with its own."""
        operations = self._operations if self._payloads else ()
        carriers = [op for op in operations if op.type.has_payload]
        pairs = zip(carriers, self._payloads, strict=True)
        return [(op, payload) for op, payload in pairs if op.type.takes is kind]

    def _require_unitary(self, verb: str) -> None:
        self._refuse_preparations(verb)
        for op in self._operations:
            if not op.is_unitary:
                raise ValueError(
                    f"{described(op)} is not unitary, so it cannot be {verb}. Do that to the "
                    "gates alone, and add noise and measurements afterwards."
                )

    def _refuse_preparations(self, verb: str) -> None:
        for op in self._operations:
            if op.type.prepares:
                raise ValueError(
                    f"{op.type.name} sets the starting state, and cannot be {verb}. "
                    "Leave it out, or write it as gates."
                )


class _HoldsGates(Protocol):
    """A circuit."""

    _gates: Gate


Gates: TypeAlias = Gate | _HoldsGates | Iterable["Gates"]

_EMPTY = Parameters()


def described(op: Operation) -> str:
    """For an error about an operation that is not a plain gate."""
    if op.option == DISSIPATIVE:
        return f"{op.type.name} with dissipators"
    return f"{op.type.name} under When" if op.is_unitary and op.conditions else op.type.name


def _runs_reversed(lengths: list[int]) -> np.ndarray:
    """The positions that list some consecutive runs last to first, each in its own order."""
    return np.argsort(-np.repeat(np.arange(len(lengths)), lengths), kind="stable")


def _flattened(gates: object) -> Iterator[Gate]:
    if isinstance(gates, Gate):
        yield gates
    elif isinstance(held := getattr(gates, "_gates", None), Gate):
        yield held
    elif isinstance(gates, Iterable) and not isinstance(gates, str | np.ndarray | jax.Array):
        for item in gates:
            yield from _flattened(item)
    else:
        hint = " Call it, as in Hadamard(wires=0)." if callable(gates) else ""
        raise TypeError(f"Expected a gate, a circuit or a list of them, but got {gates!r}.{hint}")


def join(gates: Gates) -> Gate:
    """Gates, circuits and nested lists of them, as one run."""
    flat = list(_flattened(gates))
    return Gate(
        [op for gate in flat for op in gate._operations],
        Parameters.join(gate._angles for gate in flat if gate._angles.pieces),
        Parameters.join(gate._matrices for gate in flat if gate._matrices.pieces),
        [payload for gate in flat for payload in gate._payloads],
    )
