"""Runs an OpenQASM 3 program's statements, and keeps its gates, measurements and resets."""

import contextlib
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from openqasm3 import ast

from ..._gates.circuit import Circuit
from ..._gates.gate import Gate
from .._feedback import Assumed, Outcomes, bit_name, cases, circuit_from, collapse, conditional
from .qasm3_flow import Flow
from .qasm3_gates import Call, Expander, Use, of_matrix
from .qasm3_inputs import GivenInputs, Inputs
from .qasm3_library import Builtin
from .qasm3_measured import Bits, bits_of, tabulated
from .qasm3_scope import CONSTANTS, Qubits, Scope, each_of, name_of
from .qasm3_subroutines import Subroutines
from .qasm3_syntax import parse, parse_fragment
from .qasm3_values import NotKnown, Value, unknown
from .qasm_source import MAX_BITS, Source

_Declaration: TypeAlias = ast.ClassicalDeclaration | ast.ConstantDeclaration | ast.IODeclaration
_Target: TypeAlias = ast.Identifier | ast.IndexedIdentifier | None

_Step: TypeAlias = tuple[Use, dict[str, int]]
"""And the outcomes that it depends on."""

_HARMLESS_PRAGMA = re.compile(r"braket\s++(?:result|verbatim)\b")
_UNITARY = re.compile(r"braket\s++unitary\s*+\(([^()]*+)\)([^;]++);?")
_FOR_BRAKET = re.compile(r"pragma\s++braket\b|(?<!gate )\bc?cnot\s")

_PULSES = "pulse calibrations may change what a gate does. If they do not, delete them."
_REFUSED = {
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
        self._outcomes, self._subroutines = Outcomes(), Subroutines(self._scope)
        self._unnamed = itertools.count()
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
        for (use, conditions), origin, node in uses:
            with _at(origin, node):
                gates.append(conditional(conditions, use.build()))
        return circuit_from(len(self._qubits), gates)

    def _uses(self) -> Iterator[tuple[_Step, Source, ast.QASMNode]]:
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
                    for inner, scope in self._flow.unrolled([node], self._scope):
                        yield from ((step, origin, inner) for step in self._run(inner, scope))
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

    def _declare(self, node: _Declaration, scope: Scope) -> Iterator[_Step]:
        """A classical variable. One whose value cannot be known is an error only if it is used."""
        name = self._new(node.identifier, scope)
        if _is_input(node):
            scope.variables[name] = self._inputs.take(name, scope.type(node.type))
            return
        initial = getattr(node, "init_expression", None)
        is_run = isinstance(initial, ast.QuantumMeasurement) or self._subroutines.is_call(initial)
        value = unknown(f"{name!r:.80} has no value here. Give it one where it is declared.")
        try:
            value = value._replace(type=(type := scope.type(node.type)))
            if type.base == "bit" and type.width:
                self._num_bits += type.width if scope is self._scope else 0
                if max(self._num_bits, type.width) > MAX_BITS["creg"]:
                    raise ValueError(_too_many(name, "creg"))
            if initial and not is_run:

                def evaluate(assumed: Assumed) -> Value:
                    return scope._replace(assumed={**assumed, **scope.assumed}).stored(
                        initial, type
                    )

                value = tabulated(evaluate, value, {})
        except NotKnown as error:
            value = unknown(str(error), value.type)
        scope.variables[name] = value._replace(
            is_constant=isinstance(node, ast.ConstantDeclaration)
        )
        if is_run:
            yield from self._store(initial, scope, node.identifier, scope)

    def _store(
        self,
        source: ast.QASMNode | None,
        inside: Scope,
        target: _Target,
        scope: Scope,
        operator: ast.AssignmentOperator = ast.AssignmentOperator["="],
    ) -> Iterator[_Step]:
        """Runs a measurement or a call, or works out an expression, in the scope `inside`."""
        if isinstance(source, ast.QuantumMeasurement):
            yield from self._measure(self._wires(source.qubit, inside), target, scope)
        elif isinstance(source, ast.FunctionCall) and self._subroutines.is_call(source):
            body, inside = self._subroutines.enter(source, inside)
            result = None
            for node, own in self._flow.called(body, inside):
                if isinstance(node, ast.ReturnStatement):
                    result, inside = node.expression, own
                else:
                    yield from self._run(node, own)
            if target and result is None:
                raise ValueError(f"{source.name.name} returns nothing here. Give it a return.")
            yield from self._store(result, inside, target, scope, operator)
        elif target and isinstance(source, ast.Expression):
            scope.assign(ast.ClassicalAssignment(target, operator, source), inside)

    def _measure(self, wires: tuple[int, ...], target: _Target, scope: Scope) -> Iterator[_Step]:
        """Only a global register's bits give their names to outcomes. Others are numbered."""
        name, places, bits = "measurement", tuple(range(len(wires))), None
        if target:
            if (name := name_of(target)) not in scope.variables:
                raise ValueError(f"{name!r:.80} is not defined. Declare it with bit.")
            old = scope.variables[name]
            try:
                bits = list(bits_of(name, old))
            except NotKnown as error:
                scope.replace(name, unknown(str(error), old.type))
        if bits is not None:
            picked: Qubits = tuple(range(len(bits)))
            for index in getattr(target, "indices", []):
                picked = scope.picked(picked, index, "bits")
            if len(places := each_of(picked)) != len(wires):
                raise ValueError(
                    f"{len(wires)} qubits are measured into {len(places)} bits. Match their sizes."
                )
        is_global = bits is not None and not any(name in own for own in scope.variables.maps[:-1])
        for wire, place in zip(wires, places, strict=True):
            own = bit_name(name, place, len(bits or wires))
            own = own if is_global else f"{own} #{next(self._unnamed)}"
            conditions = self._outcomes.conditions(scope.assumed)
            if bits is not None and conditions and bits[place] != self._outcomes.latest.get(own, 0):
                raise ValueError(
                    f"this may or may not replace a value of {name!r:.80} that no measurement "
                    "gave. Measure into a bit that holds 0 or an earlier outcome."
                )
            outcome = self._outcomes.measured(own)
            if bits is not None:
                bits[place] = outcome
            yield _collapse(own, wire), conditions
        if bits is not None:
            scope.replace(name, Value(old.type, Bits(tuple(bits))))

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

    def _call(self, node: Call, scope: Scope) -> Iterator[_Step]:
        """Its angles and qubits may depend on outcomes."""

        def uses(assumed: Assumed) -> list[Use]:
            own = scope if assumed is scope.assumed else scope._replace(assumed=assumed)
            return list(
                self._expander.expanded(self._expander.uses(node, own, self._expander.rank))
            )

        for assumed, found in cases(uses, scope.assumed):
            yield from zip(found, itertools.repeat(self._outcomes.conditions(assumed)))

    def _run(self, node: ast.QASMNode, scope: Scope) -> Iterator[_Step]:
        if isinstance(node, Call):
            yield from self._call(node, scope)
            return
        if isinstance(node, ast.QuantumGateDefinition):
            self._expander.define(node)
            return
        self._expander.spend(self._expander.weight(node))
        uses: Iterable[Use] = ()
        match node:
            case ast.Pragma():
                uses = _pragma(node.command.strip(), scope)
            case ast.QubitDeclaration():
                self._add_qubits(self._new(node.qubit, scope), node.size)
            case ast.AliasStatement():
                scope.qubits[self._new(node.target, scope)] = scope.wires(node.value)
            case ast.ClassicalDeclaration() | ast.ConstantDeclaration() | ast.IODeclaration():
                yield from self._declare(node, scope)
            case ast.ClassicalAssignment():
                yield from self._store(node.rvalue, scope, node.lvalue, scope, node.op)
            case ast.QuantumMeasurementStatement(measure=ast.QuantumMeasurement() as measure):
                yield from self._store(measure, scope, node.target, scope)
            case ast.SubroutineDefinition():
                self._subroutines.define(node)
            case ast.ExpressionStatement() if self._subroutines.is_call(node.expression):
                yield from self._store(node.expression, scope, None, scope)
            case ast.QuantumReset():
                uses = [_collapse(None, wire) for wire in self._wires(node.qubits, scope)]
            case ast.QuantumBarrier() | ast.DelayInstruction():
                for operand in node.qubits:
                    self._wires(operand, scope)
            case _:
                usual = "this is not a gate, a declaration or a measurement. Write it as those."
                raise ValueError(_REFUSED.get(type(node), usual))
        yield from ((use, self._outcomes.conditions(scope.assumed)) for use in uses)

    def _wires(self, node: ast.QASMNode, scope: Scope) -> tuple[int, ...]:
        wires = each_of(scope.wires(node))
        self._expander.spend(len(wires) - 1)
        return wires


def _collapse(name: str | None, wire: int) -> Use:
    return Use(Builtin(0, 1, lambda wires: collapse(name, *wires)), (), (wire,))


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
            f"{command!r:.80} adds noise, which is not read. Delete the line, and add the channel "
            "with with_noise."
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
