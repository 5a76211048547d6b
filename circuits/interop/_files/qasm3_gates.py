"""Expands OpenQASM 3's gate calls, through modifiers, definitions and loops, within the limit."""

import contextlib
import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator
from types import UnionType
from typing import NamedTuple, TypeAlias

import numpy as np
from openqasm3 import ast
from qiskit.quantum_info import Operator
from scipy.linalg import schur

from ..._base.arrays import is_traced
from ..._gates.circuit import Circuit
from ..._gates.constructors import QubitUnitary
from ..._gates.gate import Gate
from .._export.qiskit import export_circuit
from .qasm3_flow import Flow, Jump, blocks_of, holds, members_of, rounds_of
from .qasm3_library import BUILTINS, Builtin
from .qasm3_scope import Scope, each_of
from .qasm3_values import FLOAT, Value, unknown
from .qasm_source import MAX_DEFINITIONS, MAX_GATES

Call: TypeAlias = ast.QuantumGate | ast.QuantumPhase

MAX_ROOT_WIRES = 8
_NODES_PER_GATE = 50
"""A long statement is worked through again at each use, and so counts as several gates."""
_GATES_PER_ROOT = 100
_NOT_YET_KNOWN = unknown("It is known only as the program runs.")
_POWERS = ast.GateModifierName.inv, ast.GateModifierName.pow


class Definition(NamedTuple):
    node: ast.QuantumGateDefinition
    num_angles: int
    num_wires: int
    least: int
    """It expands to at least this many gates."""
    rank: int
    """How many definitions came before it. Its body sees only those."""


class Use(NamedTuple):
    gate: Builtin | Definition
    angles: tuple[float, ...]
    wires: tuple[int, ...]
    controls: tuple[tuple[int, int], ...] = ()
    powers: tuple[float, ...] = ()
    """Innermost first. Once it is expanded, at most one -1 is left."""

    def build(self) -> Gate:
        assert isinstance(self.gate, Builtin)
        gate = self.gate.make(*self.angles, wires=self.wires)
        gate = gate.inverse() if self.powers else gate
        return gate.controlled(*zip(*self.controls, strict=True)) if self.controls else gate


def of_matrix(matrix: list[list[complex]], wires: tuple[int, ...]) -> Use:
    return Use(Builtin(0, len(wires), functools.partial(QubitUnitary, matrix)), (), wires)


class Expander:
    def __init__(self, variables: ChainMap[str, Value], is_for_braket: bool) -> None:
        self._outer = Scope(variables, ChainMap(), self.spend, is_for_braket)
        self._definitions: dict[str, Definition] = {}
        self._weights: dict[int, int] = {}
        self._held: dict[tuple[int, type | UnionType], bool] = {}
        self._spent = 0

    def define(self, node: ast.QuantumGateDefinition) -> None:
        name, rank = node.name.name, self.rank
        formal = [one.name for one in (*node.arguments, *node.qubits)]
        if name in self._definitions or len(set(formal)) < len(formal):
            raise ValueError(f"{name}, or an argument of it, is defined twice. Rename one.")
        if rank == MAX_DEFINITIONS:
            raise ValueError(f"the program defines more than the limit of {rank:,} gates.")
        inside = self._outer.inner(dict.fromkeys(formal, _NOT_YET_KNOWN))
        least = sum(self.least(one, inside) for one in node.body)
        counts = len(node.arguments), len(node.qubits)
        self._definitions[name] = Definition(node, *counts, min(least, MAX_GATES), rank)

    @property
    def rank(self) -> int:
        return len(self._definitions)

    def spend(self, count: int, ahead: int = 0) -> None:
        """`ahead` more are sure to follow."""
        self._spent += count
        if self._spent + ahead > MAX_GATES:
            raise ValueError(
                "with its loops, powers and definitions expanded, the program passes the limit "
                f"of {MAX_GATES:,} gates."
            )

    def least(self, statement: ast.QASMNode, scope: Scope) -> int:
        """A lower bound on its gates: what depends on a loop or an angle counts as it runs."""
        count = 1
        if isinstance(statement, ast.ForInLoop | ast.Box | ast.CompoundStatement):
            if self._holds(statement, Jump):
                return 0
            if isinstance(statement, ast.ForInLoop):
                count = 0
                with contextlib.suppress(ValueError, ArithmeticError):
                    count = len(members_of(statement, scope)[: MAX_GATES + 1])
                scope = scope.inner({statement.identifier.name: _NOT_YET_KNOWN})
            if self._holds(statement, ast.ClassicalAssignment):
                return count
            return count * (1 + sum(self.least(one, scope) for one in blocks_of(statement)[0]))
        if not isinstance(statement, Call):
            return 0
        gate = self._definitions.get(_name(statement))
        with contextlib.suppress(ValueError, ArithmeticError):
            count = max((len(each_of(scope.wires(one))) for one in statement.qubits), default=1)
        try:
            powers = _powers(statement, scope)
        except (ValueError, ArithmeticError):
            powers = (0,)
        repeats = 1 if any(power % 1 for power in powers) else abs(math.prod(map(int, powers)))
        return count * (self._cost(statement, scope) + max(repeats * (1 + _inside(gate)) - 1, 0))

    def _foreseen(self, statement: ast.QASMNode, scope: Scope) -> int:
        """A closer bound, which follows outer loops since they may set the ranges of inner ones."""
        total = self.least(statement, scope)
        if not 0 < total <= MAX_GATES or not isinstance(statement, ast.ForInLoop):
            return total
        is_nested = any(isinstance(one, ast.ForInLoop) for one in statement.block)
        if is_nested and not self._holds(statement, ast.ClassicalAssignment):
            total = 0
            with contextlib.suppress(ValueError, ArithmeticError):
                for inner in rounds_of(statement, scope):
                    total += 1 + sum(self._foreseen(one, inner) for one in statement.block)
                    if total > MAX_GATES:
                        break
        return total

    def weight(self, statement: ast.QASMNode) -> int:
        if id(statement) not in self._weights:
            self._weights[id(statement)] = 1 + _count_nodes(statement) // _NODES_PER_GATE
        return self._weights[id(statement)]

    def _cost(self, call: Call, scope: Scope) -> int:
        """A call outside every block is worked through only once, so its length adds nothing."""
        return self.weight(call) if len(scope.qubits.maps) > 1 else 1

    def _holds(self, statement: ast.QASMNode, wanted: type | UnionType) -> bool:
        if (key := (id(statement), wanted)) not in self._held:
            self._held[key] = holds(statement, wanted)
        return self._held[key]

    def enter(self, statement: ast.QASMNode, scope: Scope) -> None:
        """Counts a block, a loop or a branch, and refuses one that is sure to pass the limit."""
        if isinstance(statement, ast.ForInLoop):
            self.spend(self.weight(statement) - 1, self._foreseen(statement, scope))
        else:
            self.spend(self.weight(statement))

    def uses(self, call: Call, scope: Scope, rank: int) -> Iterator[Use]:
        """One for each qubit of the registers that it is given."""
        name = _name(call)
        own = self._definitions.get(name)
        gate = own if own and own.rank < rank else BUILTINS.get(name)
        if gate is None:
            raise ValueError(f"the gate {name!r:.80} is not defined. Define it before this line.")
        is_phase = isinstance(call, ast.QuantumPhase)
        given = [call.argument] if isinstance(call, ast.QuantumPhase) else call.arguments
        angles, powers = tuple(map(scope.real, given)), _powers(call, scope)
        operands = list(map(scope.wires, call.qubits))
        values = _control_values(call, scope)
        wanted = len(values) + gate.num_wires
        if len(angles) != gate.num_angles or (len(operands) != wanted and not is_phase):
            raise ValueError(
                f"{name} takes {gate.num_angles} angles and {wanted} qubits here, but got "
                f"{len(angles)} and {len(operands)}."
            )
        operands = operands[:wanted]  # a phase may name qubits that it has no need of
        sizes = {len(operand) for operand in operands if isinstance(operand, tuple)}
        if len(sizes) > 1:
            raise ValueError(f"{name} got registers of sizes {sorted(sizes)}. Give equal ones.")
        for index in range(max(sizes, default=1)):
            self.spend(self._cost(call, scope))
            wires = tuple(one if isinstance(one, int) else one[index] for one in operands)
            if len(set(wires)) < len(wires):
                raise ValueError(f"{name} got one qubit twice. Give distinct qubits.")
            controls = tuple(zip(wires, values, strict=False))
            yield Use(gate, angles, wires[len(values) :], controls, powers)

    def expanded(self, uses: Iterator[Use]) -> Iterator[Use]:
        """Built-in gates alone. A stack and not recursion, as definitions may nest deeply."""
        stack = [uses]
        while stack:
            if (use := next(stack[-1], None)) is None:
                stack.pop()
            elif any(power % 1 for power in use.powers):
                yield self._root(use)._replace(controls=use.controls)
            else:
                power = math.prod(map(int, use.powers))
                use = use._replace(powers=(-1,) * (power < 0)) if use.powers else use
                if abs(power) != 1:
                    self.spend(max(abs(power) - 1, 0), abs(power) * _inside(use.gate))
                    stack.append(itertools.repeat(use, abs(power)))
                elif isinstance(use.gate, Definition):
                    stack.append(self._body(use, use.gate))
                else:
                    yield use

    def _body(self, use: Use, gate: Definition) -> Iterator[Use]:
        node = gate.node
        angles = zip(node.arguments, use.angles, strict=True)
        inside = self._outer.inner({one.name: Value(FLOAT, x) for one, x in angles})
        inside.qubits.update((one.name, x) for one, x in zip(node.qubits, use.wires, strict=True))
        parts: list[Use] = []
        flow = Flow(self.enter)
        refusal = f"the gate {node.name.name} may hold only gates, loops and conditions."
        for statement, scope in flow.unrolled(node.body, inside):
            if isinstance(statement, Call):
                parts += self.uses(statement, scope, gate.rank)
            elif not isinstance(statement, ast.QuantumBarrier | ast.DelayInstruction):
                raise ValueError(refusal)
        if flow.has_ended:
            raise ValueError(refusal)
        self.spend(len(parts) * (len(use.controls) // _NODES_PER_GATE))
        return (
            part._replace(controls=use.controls + part.controls, powers=part.powers + use.powers)
            for part in (parts[::-1] if use.powers else parts)
        )

    def _root(self, use: Use) -> Use:
        """The principal power of its matrix, as the language defines a fractional `pow`."""
        count = len(use.wires)
        if not count:
            return Use(use.gate, (functools.reduce(_raised, use.powers, use.angles[0]),), ())
        if count > MAX_ROOT_WIRES:
            raise ValueError(
                f"a gate on {count} qubits has a fractional power, and the limit for that is "
                f"{MAX_ROOT_WIRES}. Scale the gate's angles instead."
            )
        parts = list(self.expanded(iter([Use(use.gate, use.angles, tuple(range(count)))])))
        if any(is_traced(angle) for part in parts for angle in part.angles):
            raise ValueError("a traced angle has a fractional power. Scale the angle instead.")
        self.spend(_GATES_PER_ROOT + (1 + len(parts)) * 4**count // _GATES_PER_ROOT)
        circuit = export_circuit(Circuit(count, [part.build() for part in parts]))
        values, vectors = schur(Operator(circuit).reverse_qargs().data, output="complex")
        turns = np.angle(np.diag(values)).tolist()
        angles = np.array([functools.reduce(_raised, use.powers, turn) for turn in turns])
        matrix = (vectors * np.exp(1j * angles)) @ vectors.conj().T
        return of_matrix(matrix.tolist(), use.wires)


def _raised(angle: float, power: float) -> float:
    """From an angle in (-pi, pi]. One that rounding has put just past -pi is taken as pi."""
    edge = math.pi + 1e-9
    return power * (angle + math.tau * ((edge - angle) // math.tau))


def _name(call: Call) -> str:
    return "gphase" if isinstance(call, ast.QuantumPhase) else call.name.name


def _inside(gate: Builtin | Definition | None) -> int:
    return gate.least if isinstance(gate, Definition) else 0


def _powers(call: Call, scope: Scope) -> tuple[float, ...]:
    found = [one.argument for one in reversed(call.modifiers) if one.modifier in _POWERS]
    powers = tuple(-1 if argument is None else scope.real(argument) for argument in found)
    if any(map(is_traced, powers)):
        raise ValueError("pow got a traced value. Scale the gate's angle instead.")
    return powers


def _control_values(call: Call, scope: Scope) -> list[int]:
    values: list[int] = []
    for one in call.modifiers:
        if one.modifier not in _POWERS:
            count = scope.integer(one.argument) if one.argument else 1
            if not 0 < count <= len(call.qubits) - len(values):
                raise ValueError(
                    f"{one.modifier.name}({count}) does not fit the {len(call.qubits)} qubits of "
                    f"{_name(call)}. Give one for each control."
                )
            values += [int(one.modifier is ast.GateModifierName.ctrl)] * count
    return values


def _count_nodes(statement: ast.QASMNode) -> int:
    """Outside its blocks."""
    count, stack, blocks = 0, [statement], set(map(id, blocks_of(statement)))
    while stack:
        item = stack.pop()
        if isinstance(item, ast.QASMNode):
            count += 1
            stack += vars(item).values()
        elif isinstance(item, list | tuple) and id(item) not in blocks:
            stack += item
    return count
