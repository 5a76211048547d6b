"""Works out which block of a Qiskit `if_test` or `switch` runs, from the values of its bits."""

import operator
from collections.abc import Callable

from qiskit import circuit as qk
from qiskit.circuit.classical import expr, types

Reader = Callable[[qk.Clbit], int]

_BINARY = {
    "BIT_AND": operator.and_,
    "BIT_OR": operator.or_,
    "BIT_XOR": operator.xor,
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "SHIFT_LEFT": operator.lshift,
    "SHIFT_RIGHT": operator.rshift,
}


def chosen_block(operation: qk.IfElseOp | qk.SwitchCaseOp, read: Reader) -> int | None:
    """Its index among the operation's blocks, or `None` if none runs."""
    if isinstance(operation, qk.SwitchCaseOp):
        value = _value(operation.target, read)
        labels = enumerate(own for own, _ in operation.cases_specifier())
        return next((k for k, own in labels if value in own or qk.CASE_DEFAULT in own), None)
    if isinstance(condition := operation.condition, tuple):
        bits = [condition[0]] if isinstance(condition[0], qk.Clbit) else list(condition[0])
        # Bit by bit, so that a long register makes few cases.
        wanted = enumerate(bits)
        holds = condition[1] >> len(bits) == 0 and all(
            read(bit) == condition[1] >> place & 1 for place, bit in wanted
        )
    else:
        holds = bool(_value(condition, read))
    return 0 if holds else 1 if len(operation.blocks) > 1 else None


def _value(node: object, read: Reader) -> int:
    match node:
        case qk.Clbit():
            return read(node)
        case qk.ClassicalRegister():
            return sum(read(bit) << place for place, bit in enumerate(node))
        case expr.Var() if not node.standalone:
            return _value(node.var, read)
        case expr.Value() if isinstance(node.value, int):
            return int(node.value)
        case expr.Index():
            index, whole = _value(node.index, read), getattr(node.target, "var", None)
            if isinstance(whole, qk.ClassicalRegister):
                return read(whole[index])
            return _value(node.target, read) >> index & 1
        case expr.Cast() if node.type.kind is types.Bool:
            return int(bool(_value(node.operand, read)))
        case expr.Cast() if node.type.kind is types.Uint:
            return _fitted(_value(node.operand, read), node)
        case expr.Unary() if node.op.name in ("BIT_NOT", "LOGIC_NOT"):
            return _fitted(~_value(node.operand, read), node)
        case expr.Binary() if node.op.name in ("LOGIC_AND", "LOGIC_OR"):
            first = _value(node.left, read)
            return first if first == (node.op.name == "LOGIC_OR") else _value(node.right, read)
        case expr.Binary() if node.op.name in _BINARY:
            operands = _value(node.left, read), _value(node.right, read)
            return _fitted(int(_BINARY[node.op.name](*operands)), node)
    raise ValueError(
        f"the condition holds {node!r:.80}, which is not read. Write it with bits, registers, "
        "integers, comparisons and logic."
    )


def _fitted(number: int, node: expr.Expr) -> int:
    return number % (1 << getattr(node.type, "width", 1))
