"""The numbers and qubits that OpenQASM 3's expressions stand for."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from openqasm3 import ast

from .._feedback import NOTHING_ASSUMED, Assumed
from . import qasm3_operators as operators
from . import qasm3_values as values
from .qasm3_measured import Bits, Measured, resolved, tabulated
from .qasm3_values import BIT, BOOL, FLOAT, INT, BaseType, NotKnown, Type, Value
from .qasm_source import MAX_BITS, MAX_GATES

Qubits: TypeAlias = int | tuple[int, ...]
"""A wire, or a register's wires."""

_CONSTANTS = {"pi": math.pi, "tau": math.tau, "euler": math.e}
_CONSTANTS |= {"π": math.pi, "\u03c4": math.tau, "\u2107": math.e}
CONSTANTS = {name: Value(FLOAT, x, is_constant=True) for name, x in _CONSTANTS.items()}

_BASE_TYPES: dict[type, BaseType] = {
    ast.BitType: "bit",
    ast.IntType: "int",
    ast.UintType: "uint",
    ast.FloatType: "float",
    ast.AngleType: "angle",
}
_ELEMENTS_PER_GATE = 10
_NOT_EVALUATED = "durations and complex numbers are not evaluated. Use a real number."


class Scope(NamedTuple):
    variables: ChainMap[str, Value]
    qubits: ChainMap[str, Qubits]
    spend: Callable[[int], None]
    """Counts work, such as that on a long array, toward the limit on gates."""
    is_for_braket: bool = False
    assumed: Assumed = NOTHING_ASSUMED
    """The outcomes of the branch that is being read."""

    def inner(self, variables: Mapping[str, Value]) -> "Scope":
        return Scope(self.variables.new_child({**variables}), self.qubits.new_child(), *self[2:])

    def real(self, node: ast.QASMNode) -> Any:
        """A float, or a tracer if it depends on a traced input."""
        return values.real(self.value(node))

    def integer(self, node: ast.QASMNode) -> int:
        return _integer(self.value(node))

    def size(self, node: ast.QASMNode) -> int:
        if (size := self.integer(node)) < 1:
            raise ValueError(f"a register cannot have the size {size}. Give a positive one.")
        return size

    def type(self, node: ast.QASMNode) -> Type:
        if isinstance(node, ast.BoolType):
            return BOOL
        if isinstance(node, ast.ArrayType):
            shape = tuple(map(self.size, node.dimensions))
            if math.prod(shape) > MAX_GATES:
                raise ValueError(f"an array passes the limit of {MAX_GATES:,} numbers.")
            return self.type(node.base_type)._replace(shape=shape)
        if (base := _BASE_TYPES.get(type(node))) is None:
            raise NotKnown(_NOT_EVALUATED)
        size = getattr(node, "size", None)
        width = self.size(size) if size else 1 if base == "bit" else None
        if base != "bit" and (width or 0) > MAX_BITS["creg"]:
            raise ValueError(f"{base}[{width}] passes the limit of {MAX_BITS['creg']:,} bits.")
        return Type(base, width)

    def stored(self, node: ast.QASMNode, type: Type) -> Value:
        """The value that a variable of this type gets from the expression."""
        if not isinstance(node, ast.ArrayLiteral):
            self.spend(math.prod(type.shape) // _ELEMENTS_PER_GATE)
            return values.converted(self.value(node), type)
        if type.shape[:1] != (len(node.values),):
            raise ValueError(f"got {len(node.values)} values for {type}. Match their number.")
        inner = type._replace(shape=type.shape[1:])
        return Value(type, tuple(self.stored(one, inner) for one in node.values))

    def value(self, node: ast.QASMNode) -> Value:
        match node:
            case ast.FloatLiteral():
                return Value(FLOAT, node.value)
            case ast.IntegerLiteral():
                return Value(INT, node.value)
            case ast.Identifier(name=name):
                if isinstance((found := self.variable(name)).data, Measured):
                    self.spend(1)  # it is read once for each case
                if self.is_for_braket and isinstance(found.data, Bits) and found.type.width != 1:
                    raise ValueError(
                        "this program is written for Braket, which counts a register's bits from "
                        f"the left. Test its bits one by one, as in {name:.80}[0]."
                    )
                return resolved(found, self.assumed)
            case ast.UnaryExpression():
                return operators.unary(node.op.name, self.value(node.expression))
            case ast.BinaryExpression() if node.op.name in ("&&", "||"):
                first = values.truth(self.value(node.lhs))
                is_settled = first == (node.op.name == "||")
                return Value(BOOL, int(first if is_settled else values.truth(self.value(node.rhs))))
            case ast.BinaryExpression():
                return operators.binary(node.op.name, self.value(node.lhs), self.value(node.rhs))
            case ast.FunctionCall():
                return operators.function(node.name.name, list(map(self.value, node.arguments)))
            case ast.Cast():
                return values.cast(self.value(node.argument), self.type(node.type))
            case ast.BooleanLiteral():
                return Value(BOOL, int(node.value))
            case ast.BitstringLiteral():
                return Value(Type("bit", node.width), node.value)
            case ast.IndexExpression():
                return self._indexed_value(node.collection, node.index)
            case ast.IndexedIdentifier():
                found = self._indexed_value(node.name, node.indices[0])
                for index in node.indices[1:]:
                    found = self._selected(found, _selectors(index))
                return found
            case ast.SizeOf():
                shape = self.value(node.target).type.shape
                axis = self.integer(node.index) if node.index else 0
                return Value(INT, shape[_position(axis, len(shape), "dimensions")])
            case ast.ImaginaryLiteral() | ast.DurationLiteral() | ast.DurationOf():
                raise NotKnown(_NOT_EVALUATED)
        raise ValueError("expected a number here. Write it with constants, inputs and operators.")

    def _indexed_value(self, whole: ast.QASMNode, index: ast.IndexElement) -> Value:
        """Of a measured register, only the bits that are picked are read."""
        data = self.variable(whole.name).data if isinstance(whole, ast.Identifier) else None
        if isinstance(data, Bits):
            places = each_of(self.picked(tuple(range(len(data.bits))), index, "bits"))
            return _register(data.bit(place, self.assumed) for place in places)
        return self._selected(self.value(whole), _selectors(index))

    def variable(self, name: str) -> Value:
        if name not in self.variables:
            raise ValueError(f"{name!r:.80} has no value here. Declare it with const or input.")
        return self.variables[name]

    def replace(self, name: str, value: Value) -> None:
        """In the block that declared it."""
        next(block for block in self.variables.maps if name in block)[name] = value

    def assign(self, node: ast.ClassicalAssignment, source: "Scope") -> None:
        """The right side is read in `source`, which is a subroutine's for what it returns."""
        target, symbol = node.lvalue, node.op.name.removesuffix("=")
        name, indices = name_of(target), getattr(target, "indices", [])
        if (old := self.variable(name)).is_constant:
            raise ValueError(
                f"{name} is a constant, so it cannot change. Declare it without const."
            )
        selectors = [one for index in indices for one in _selectors(index)]

        def evaluate(assumed: Assumed) -> Value:
            scope = self._replace(assumed=assumed)
            new = source._replace(assumed=assumed).value(node.rvalue)
            new = operators.binary(symbol, scope.value(target), new) if symbol else new
            is_read = selectors and isinstance(old.data, Measured)
            return scope._updated(resolved(old, assumed) if is_read else old, selectors, new)

        try:
            self.replace(name, tabulated(evaluate, old, self.assumed))
        except NotKnown as error:
            self.replace(name, values.unknown(str(error), old.type))

    def _updated(self, old: Value, indices: list[ast.QASMNode], new: Value) -> Value:
        if not indices:
            self.spend(math.prod(old.type.shape) // _ELEMENTS_PER_GATE)
            return values.converted(new, old.type)
        if old.data is None:
            raise NotKnown(
                f"{old.problem} Setting a part of it is not enough: give all of it a value first."
            )
        parts = list(self.parts(old))
        if isinstance(indices[0], ast.DiscreteSet | ast.RangeDefinition):
            raise ValueError("cannot assign to a slice. Assign to one element at a time.")
        at = _position(self._index(indices[0]), len(parts), "elements")
        parts[at] = self._updated(parts[at], indices[1:], new)
        if old.type.shape:
            return old._replace(data=tuple(parts))
        return values.cast(_register(parts), old.type)

    def parts(self, value: Value) -> Sequence[Value]:
        """An array's elements, or an integer's bits from the least significant."""
        type = value.type
        if not type.shape and not (type.is_integer and type.width):
            raise ValueError(
                f"a value of type {type} has no elements. Use an array, or an integer with a "
                "number of bits, such as uint[8]."
            )
        self.spend((type.shape[0] if type.shape else type.width or 0) // _ELEMENTS_PER_GATE)
        if type.shape:
            return value.data
        if self.is_for_braket:
            raise ValueError(
                "this program is written for Braket, which counts a number's bits from the left, "
                "while the language counts from the right. Pick a bit with (n >> i) & 1."
            )
        number = values.known(value, "a bit of an integer")
        return [Value(BIT, number >> place & 1) for place in range(type.width or 0)]

    def _selected(self, whole: Value, selectors: list[ast.QASMNode]) -> Value:
        first, *rest = selectors
        parts = whole.data if whole.type.shape else self.parts(whole)
        if not isinstance(first, ast.DiscreteSet | ast.RangeDefinition):
            part = parts[_position(self._index(first), len(parts), "elements")]
            return self._selected(part, rest) if rest else part
        found = [parts[at] for at in self._positions(first, len(parts), "elements")]
        found = [self._selected(part, rest) for part in found] if rest else found
        self.spend(len(found) // _ELEMENTS_PER_GATE)
        if not whole.type.shape:
            return _register(found)
        return Value(found[0].type._replace(shape=(len(found), *found[0].type.shape)), tuple(found))

    def range(self, node: ast.RangeDefinition, size: int | None = None) -> range:
        """It includes its end. `size` is that of a register which it slices."""
        if not size and not (node.start and node.end):
            raise ValueError("a loop's range needs both its ends, as in [0:3].")
        step = self.integer(node.step) if node.step else 1
        if not step:
            raise ValueError("a range has a step of 0. Give another.")
        first, last = (0, -1) if step > 0 else (-1, 0)
        start = self.integer(node.start) if node.start else first
        end = self.integer(node.end) if node.end else last
        if size:
            start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        return range(start, end + (1 if step > 0 else -1), step)

    def _index(self, node: ast.QASMNode) -> int:
        value = self.value(node)
        return _integer(Value(INT, value.data) if value.is_only_an_index else value)

    def _positions(
        self, node: ast.DiscreteSet | ast.RangeDefinition, size: int, noun: str
    ) -> Sequence[int]:
        if isinstance(node, ast.DiscreteSet):
            return [_position(self._index(one), size, noun) for one in node.values]
        # Only its members must exist: 0:2:5 is 0, 2 and 4.
        if not (found := self.range(node, size)):
            raise ValueError(f"a slice holds 0 {noun}. Check its bounds, and the sign of its step.")
        for at in found[0], found[-1]:
            if not 0 <= at < size:
                raise ValueError(
                    f"index {at - size if at < 0 else at} is out of range for {size} {noun} "
                    f"(0 to {size - 1}). A range includes its end."
                )
        return found

    def wires(self, node: ast.QASMNode) -> Qubits:
        match node:
            case ast.Identifier(name=name) if name in self.qubits:
                return self.qubits[name]
            case ast.Identifier(name=name):
                raise ValueError(f"the qubit {name!r:.80} is not defined. Declare it first.")
            case ast.IndexedIdentifier(name=register, indices=indices):
                found = self.wires(register)
                for index in indices:
                    found = self.picked(found, index)
                return found
            case ast.IndexExpression():
                return self.picked(self.wires(node.collection), node.index)
            case ast.Concatenation():
                both = (*each_of(self.wires(node.lhs)), *each_of(self.wires(node.rhs)))
                if len(set(both)) == len(both):
                    return both
        raise ValueError("expected distinct qubits, such as q, q[0] or q[0:2].")

    def picked(self, register: Qubits, index: ast.IndexElement, noun: str = "qubits") -> Qubits:
        only, *rest = _selectors(index)
        if isinstance(register, int) or rest:
            raise ValueError("only a register takes an index, and only one.")
        if not isinstance(only, ast.DiscreteSet | ast.RangeDefinition):
            return register[_position(self._index(only), len(register), noun)]
        found = tuple(register[at] for at in self._positions(only, len(register), noun))
        if len(found) > MAX_BITS["qreg"]:
            raise ValueError(f"a slice holds {len(found)} {noun}. Check its bounds.")
        return found


def each_of(qubits: Qubits) -> tuple[int, ...]:
    return (qubits,) if isinstance(qubits, int) else qubits


def name_of(target: ast.Identifier | ast.IndexedIdentifier) -> str:
    return target.name.name if isinstance(target, ast.IndexedIdentifier) else target.name


def _selectors(index: ast.IndexElement) -> list[ast.QASMNode]:
    """What stands between a pair of square brackets, for each dimension."""
    return list(index) if isinstance(index, list) else [index]


def _integer(value: Value) -> int:
    number = values.known(value, "a size, an index or a count")
    if not abs(number) < 2**63 or number % 1:
        raise ValueError(
            f"got {values.shown(number)} for a size, an index or a count. Give a 64-bit integer."
        )
    return int(number)


def _position(index: int, size: int, noun: str) -> int:
    if not -size <= index < size:
        raise ValueError(f"index {index} is out of range for {size} {noun} (0 to {size - 1}).")
    return index % size


def _register(bits: Iterable[Value]) -> Value:
    digits = "".join(str(values.known(bit, "a bit")) for bit in bits)
    return Value(Type("bit", len(digits)), int(digits[::-1], 2))
