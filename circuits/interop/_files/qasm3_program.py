"""Runs an OpenQASM 3 program's statements, and keeps the gates of one that is unitary."""

import contextlib
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import TypeAlias

from openqasm3 import ast

from ..._gates.circuit import Circuit
from ..._gates.gate import Gate
from .qasm3_flow import Flow
from .qasm3_gates import Call, Expander, Use, of_matrix
from .qasm3_inputs import GivenInputs, Inputs
from .qasm3_scope import CONSTANTS, Scope, each_of, name_of
from .qasm3_syntax import parse, parse_fragment
from .qasm3_values import NotKnown, unknown
from .qasm_source import MAX_BITS, Source

_Declaration: TypeAlias = ast.ClassicalDeclaration | ast.ConstantDeclaration | ast.IODeclaration
_Target: TypeAlias = ast.Identifier | ast.IndexedIdentifier | None

_HARMLESS_PRAGMA = re.compile(r"braket\s++(?:result|verbatim)\b")
_UNITARY = re.compile(r"braket\s++unitary\s*+\(([^()]*+)\)([^;]++);?")
_FOR_BRAKET = re.compile(r"pragma\s++braket\b|(?<!gate )\bc?cnot\s")

_PULSES = "pulse calibrations may change what a gate does. If they do not, delete them."
_REFUSED = {
    ast.SubroutineDefinition: "subroutines are not read. Write this one as a gate definition.",
    ast.ExternDeclaration: "an external function cannot be called. Pass its result as an input.",
    ast.CalibrationStatement: _PULSES,
    ast.CalibrationDefinition: _PULSES,
    ast.CalibrationGrammarDeclaration: _PULSES,
}


class Program:
    def __init__(self, source: Source, given: Inputs) -> None:
        self._source, variables = source, ChainMap(dict(CONSTANTS))
        is_for_braket = "stdgates.inc" not in source.text and bool(_FOR_BRAKET.search(source.text))
        self._expander = Expander(variables, is_for_braket)
        self._scope = Scope(variables, ChainMap(), self._expander.spend, is_for_braket)
        self._flow = Flow(self._expander.enter)
        self._qubits: list[str] = []
        self._is_physical = False
        self._num_bits = 0
        self._used: set[int] = set()
        self._measured: set[int] = set()
        self._statements = list(self._parsed(source))
        declarations = (node for node, _ in self._statements if isinstance(node, _Declaration))
        names = [node.identifier.name for node in declarations if _is_input(node)]
        self._inputs = GivenInputs(names, given, source.name)

    def read(self) -> Circuit:
        # All of it is expanded, and so known to be within the limits, before a gate is made.
        uses = list(self._uses())
        if not self._qubits:
            raise ValueError(
                f"{self._source.name} declares no qubits. It needs a line such as 'qubit q;'."
            )
        gates: list[Gate] = []
        for use, origin, node in uses:
            with _at(origin, node):
                gates.append(use.build())
        return Circuit(len(self._qubits), gates)

    def _uses(self) -> Iterator[tuple[Use, Source, ast.QASMNode]]:
        for are_calls, group in itertools.groupby(
            self._statements, lambda pair: isinstance(pair[0], Call)
        ):
            statements, ahead = list(group), 0
            # Calls change no variable, so a row of them can be sized up before any is expanded.
            for node, origin in statements if are_calls else ():
                with _at(origin, node):
                    ahead += self._expander.least(node, self._scope)
                    self._expander.spend(0, ahead)
            for node, origin in statements:
                with _at(origin, lambda: self._flow.current):
                    yield from self._unrolled(node, origin)
                if self._flow.has_ended:
                    return
        self._inputs.check_all_taken()

    def _parsed(self, source: Source) -> Iterator[tuple[ast.QASMNode, Source]]:
        for name in set(re.findall(r"\$[0-9]+", source.text)):
            if (wire := int(name[1:20])) >= MAX_BITS["qreg"]:
                line = source.text.count("\n", 0, source.text.index(name)) + 1
                raise source.error(line, _too_many(name, "qreg"))
            self._is_physical, self._scope.qubits[name] = True, wire
            self._qubits += [f"${other}" for other in range(len(self._qubits), wire + 1)]
        for node in parse(source):
            if not isinstance(node, ast.Include):
                yield node, source
            elif node.filename not in ("stdgates.inc", "braket_gates.inc"):
                yield from self._parsed(source.included(node.filename, _line(node)))

    def _declare(self, node: _Declaration, scope: Scope) -> None:
        """A classical variable. One whose value cannot be known is an error only if it is used."""
        name = self._new(node.identifier, scope)
        if _is_input(node):
            scope.variables[name] = self._inputs.take(name, scope.type(node.type))
            return
        initial = getattr(node, "init_expression", None)
        value = unknown(f"{name!r:.80} has no value here. Give it one where it is declared.")
        try:
            value = value._replace(type=(type := scope.type(node.type)))
            if type.base == "bit" and type.width:
                self._num_bits += type.width if scope is self._scope else 0
                if max(self._num_bits, type.width) > MAX_BITS["creg"]:
                    raise ValueError(_too_many(name, "creg"))
            if initial and not isinstance(initial, ast.QuantumMeasurement):
                value = scope.stored(initial, type)
        except NotKnown as error:
            value = unknown(str(error), value.type)
        scope.variables[name] = value._replace(
            is_constant=isinstance(node, ast.ConstantDeclaration)
        )
        if isinstance(initial, ast.QuantumMeasurement):
            self._measure(initial, node.identifier, scope)

    def _measure(self, node: ast.QuantumMeasurement, target: _Target, scope: Scope) -> None:
        if target:
            if (name := name_of(target)) not in scope.variables:
                raise ValueError(f"{name!r:.80} is not defined. Declare it with bit.")
            problem = (
                f"{name!r:.80} holds the result of a measurement, so a circuit that depends on it "
                "is not unitary. Use a controlled gate, and measure at the end."
            )
            scope.replace(name, unknown(problem, scope.variables[name].type))
        self._measured |= self._wires(node.qubit, scope)

    def _new(self, identifier: ast.Identifier, scope: Scope) -> str:
        """A block may reuse a name from outside it."""
        if (name := identifier.name) in scope.variables.maps[0] or name in scope.qubits.maps[0]:
            raise ValueError(f"{name!r:.80} is already defined. Choose another name.")
        return name

    def _add_qubits(self, name: str, size: ast.Expression | None) -> None:
        if self._is_physical:
            raise ValueError(f"{name} is declared beside physical qubits such as $0. Use one kind.")
        first, count = len(self._qubits), self._scope.size(size) if size else 1
        if first + count > MAX_BITS["qreg"]:
            raise ValueError(_too_many(name, "qreg"))
        self._qubits += [f"{name}[{index}]" for index in range(count)] if size else [name]
        self._scope.qubits[name] = tuple(range(first, first + count)) if size else first

    def _unrolled(
        self, whole: ast.QASMNode, origin: Source
    ) -> Iterator[tuple[Use, Source, ast.QASMNode]]:
        for node, scope in self._flow.unrolled([whole], self._scope):
            for use in self._run(node, scope):
                wires = {*use.wires, *(wire for wire, _ in use.controls)}
                self._refuse_measured("a gate", wires)
                self._used |= wires
                yield use, origin, node

    def _run(self, node: ast.QASMNode, scope: Scope) -> Iterator[Use]:
        if isinstance(node, Call):
            uses = self._expander.uses(node, scope, self._expander.rank)
            yield from self._expander.expanded(uses)
            return
        if isinstance(node, ast.QuantumGateDefinition):
            self._expander.define(node)
            return
        self._expander.spend(self._expander.weight(node))
        match node:
            case ast.Pragma():
                yield from _pragma(node.command.strip(), scope)
            case ast.QubitDeclaration():
                self._add_qubits(self._new(node.qubit, scope), node.size)
            case ast.AliasStatement():
                scope.qubits[self._new(node.target, scope)] = scope.wires(node.value)
            case ast.ClassicalDeclaration() | ast.ConstantDeclaration() | ast.IODeclaration():
                self._declare(node, scope)
            case ast.ClassicalAssignment():
                scope.assign(node)
            case ast.QuantumMeasurementStatement(measure=ast.QuantumMeasurement() as measure):
                self._measure(measure, node.target, scope)
            case ast.QuantumReset():
                self._refuse_measured("reset", wires := self._wires(node.qubits, scope))
                if late := wires & self._used:
                    raise ValueError(
                        f"reset acts on {self._qubits[min(late)]} after a gate has, so the circuit "
                        "is not unitary. Use a fresh qubit."
                    )
            case ast.QuantumBarrier() | ast.DelayInstruction():
                for operand in node.qubits:
                    self._wires(operand, scope)
            case _:
                usual = "this is not a gate, a declaration or a measurement. Write it as those."
                raise ValueError(_REFUSED.get(type(node), usual))

    def _wires(self, node: ast.QASMNode, scope: Scope) -> set[int]:
        wires = each_of(scope.wires(node))
        self._expander.spend(len(wires) - 1)
        return set(wires)

    def _refuse_measured(self, actor: str, wires: set[int]) -> None:
        if late := wires & self._measured:
            raise ValueError(
                f"{actor} acts on {self._qubits[min(late)]} after it is measured, so the circuit "
                "is not unitary. Move the measurement to the end."
            )


def _pragma(command: str, scope: Scope) -> Iterator[Use]:
    if unitary := _UNITARY.fullmatch(command):
        match parse_fragment(f"barrier {unitary[2]};"):
            case [ast.QuantumBarrier(qubits=operands)]:
                wires = tuple(wire for one in operands for wire in each_of(scope.wires(one)))
            case _:
                raise ValueError("cannot read the matrix's qubits. Write them as q[0], q[1].")
        rows = "".join(unitary[1].split()).replace("im", "j").strip("[]").split("],[")
        try:
            matrix = [list(map(complex, row.split(","))) for row in rows]
        except ValueError:
            raise ValueError("cannot read the matrix. Write its entries as 0.6 - 0.8im.") from None
        if {len(matrix), *map(len, matrix)} != {side := 2 ** len(wires)}:
            raise ValueError(f"the matrix does not fit its qubits. Give {side} rows of {side}.")
        yield of_matrix(matrix, wires)
    elif re.match(r"braket\s++noise\b", command):
        raise ValueError(
            f"{command!r:.80} adds noise, so the circuit is not unitary. Delete the line for the "
            "ideal circuit."
        )
    elif not _HARMLESS_PRAGMA.match(command):
        raise ValueError(
            f"cannot read the pragma {command!r:.80}, which may change the state. If it does not, "
            "delete the line."
        )


def _is_input(node: ast.QASMNode) -> bool:
    return isinstance(node, ast.IODeclaration) and node.io_identifier is ast.IOKeyword.input


def _too_many(name: str, kind: str) -> str:
    bits = "qubits" if kind == "qreg" else "classical bits"
    return f"{name:.80} takes the {bits} past the limit of {MAX_BITS[kind]:,}."


def _line(node: ast.QASMNode) -> int:
    return node.span.start_line if node.span else 1


@contextlib.contextmanager
def _at(source: Source, node: ast.QASMNode | Callable[[], ast.QASMNode]) -> Iterator[None]:
    """Gives errors a line: that of `node`, or of the node that it returns once one is raised."""
    try:
        yield
        return
    except ValueError as error:
        problem = str(error)
    except ArithmeticError:
        problem = "a number overflows, or is divided by zero. Angles must be finite."
    except RecursionError:
        problem = "this nests too deeply. Write it out."
    raise source.error(_line(node() if callable(node) else node), problem)
