"""OpenQASM 3's subroutines, which are written out at each call."""

from collections import ChainMap
from collections.abc import Sequence

from openqasm3 import ast

from .qasm3_measured import tabulated
from .qasm3_scope import Qubits, Scope, each_of
from .qasm3_values import Value, unknown
from .qasm_source import MAX_DEFINITIONS


class Subroutines:
    def __init__(self, outermost: Scope) -> None:
        self._outermost, self._defined = outermost, dict[str, ast.SubroutineDefinition]()

    def define(self, node: ast.SubroutineDefinition) -> None:
        name, formal = node.name.name, [one.name.name for one in node.arguments]
        if name in self._defined or len(set(formal)) < len(formal):
            raise ValueError(f"{name}, or an argument of it, is defined twice. Rename one.")
        if len(self._defined) == MAX_DEFINITIONS:
            raise ValueError(
                f"the program defines more than the limit of {MAX_DEFINITIONS:,} subroutines."
            )
        self._defined[name] = node

    def is_call(self, node: object) -> bool:
        return isinstance(node, ast.FunctionCall) and node.name.name in self._defined

    def enter(self, call: ast.FunctionCall, caller: Scope) -> tuple[Sequence[ast.QASMNode], Scope]:
        """The body, and a scope that holds its arguments. It sees no qubits but its own."""
        node, name = self._defined[call.name.name], call.name.name
        if len(call.arguments) != len(node.arguments):
            raise ValueError(
                f"{name} takes {len(node.arguments)} arguments, but got {len(call.arguments)}."
            )
        variables, qubits = dict[str, Value](), dict[str, Qubits]()
        for formal, given in zip(node.arguments, call.arguments, strict=True):
            if isinstance(formal, ast.QuantumArgument):
                wires = each_of(caller.wires(given))
                if len(wires) != (size := self._outermost.size(formal.size) if formal.size else 1):
                    raise ValueError(
                        f"{name} takes {size} qubits as {formal.name.name}, but got {len(wires)}."
                    )
                qubits[formal.name.name] = wires if formal.size else wires[0]
            else:
                variables[formal.name.name] = self._argument(formal, given, caller)
        outer = self._outermost._replace(qubits=ChainMap(qubits), assumed=caller.assumed)
        return node.body, outer.inner(variables)

    def _argument(self, formal: ast.ClassicalArgument, given: ast.QASMNode, caller: Scope) -> Value:
        if isinstance(formal.type, ast.ArrayReferenceType):
            raise ValueError("a subroutine cannot take an array here. Pass its elements.")
        type = self._outermost.type(formal.type)
        return tabulated(
            lambda own: caller._replace(assumed={**own, **caller.assumed}).stored(given, type),
            unknown("", type),
            {},
        )
