"""Follows OpenQASM 3's loops and branches, with known values or with assumed outcomes."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import UnionType
from typing import TypeAlias

from openqasm3 import ast

from .._feedback import cases
from .qasm3_scope import Scope
from .qasm3_values import INT, Value, converted, truth

Jump: TypeAlias = (
    ast.BreakStatement | ast.ContinueStatement | ast.EndStatement | ast.ReturnStatement
)
_Unrolling: TypeAlias = Generator[tuple[ast.QASMNode, Scope], None, Jump | None]
"""The statements to run, each with its scope. It returns the jump that cut them short, if any."""


class Flow:
    """`on_entry` is called before each block, loop or branch, and may refuse it as too large."""

    def __init__(self, on_entry: Callable[[ast.QASMNode, Scope], None]) -> None:
        self._on_entry = on_entry
        self.current = ast.QASMNode()
        """The statement that an error belongs to."""
        self.has_ended = False
        self._jumped_from: Scope | None = None

    def unrolled(self, statements: Sequence[ast.QASMNode], scope: Scope) -> _Unrolling:
        """Each statement that has no block, as often as it runs. The caller runs one before it
        takes the next, so that a condition sees the variables as they then are."""
        for statement in statements:
            self.current = statement
            if annotations := getattr(statement, "annotations", None):
                raise ValueError(
                    f"the annotation @{annotations[0].keyword} may change what the "
                    "program does. If it does not, delete it."
                )
            if isinstance(statement, Jump):
                self.has_ended = isinstance(statement, ast.EndStatement)
                self._jumped_from = scope
                return statement
            if not blocks_of(statement):
                yield statement, scope
                continue
            self._on_entry(statement, scope)
            if isinstance(statement, ast.ForInLoop | ast.WhileLoop):
                jump = yield from self._looped(statement, scope)
            else:
                jump = yield from self._branched(statement, scope)
            if jump:
                return jump
        return None

    def called(
        self, body: Sequence[ast.QASMNode], scope: Scope
    ) -> Iterator[tuple[ast.QASMNode, Scope]]:
        """`unrolled`, for a subroutine. The `return` that ends it, if any, comes last."""
        jump = yield from self.unrolled(body, scope)
        if isinstance(jump, ast.ReturnStatement) and self._jumped_from:
            yield jump, self._jumped_from
        elif jump:
            raise ValueError("this would leave its subroutine with no return. Use return.")

    def _branched(self, statement: ast.QASMNode, scope: Scope) -> _Unrolling:
        """Where outcomes decide, each block runs once for each case that chooses it."""
        choices = cases(lambda own: _chosen(statement, scope._replace(assumed=own)), scope.assumed)
        for assumed, block in choices:
            jump = yield from self.unrolled(block, scope._replace(assumed=assumed).inner({}))
            if jump and len(choices) > 1:
                raise ValueError(
                    "whether this leaves its loop, subroutine or program depends on a measurement. "
                    "Put the statements that it would skip under an if."
                )
        return jump

    def _looped(self, loop: ast.ForInLoop | ast.WhileLoop, scope: Scope) -> _Unrolling:
        for inner in rounds_of(loop, scope):
            scope.spend(1)
            jump = yield from self.unrolled(loop.block, inner)
            if isinstance(jump, ast.EndStatement | ast.ReturnStatement):
                return jump
            if isinstance(jump, ast.BreakStatement):
                break
            self.current = loop
            if isinstance(loop, ast.WhileLoop):
                self._on_entry(loop, scope)  # its condition is worked out again
        return None


def blocks_of(statement: ast.QASMNode) -> list[Sequence[ast.QASMNode]]:
    match statement:
        case ast.QuantumGate():
            return []
        case ast.ForInLoop(block=block) | ast.WhileLoop(block=block) | ast.Box(body=block):
            return [block]
        case ast.CompoundStatement():
            return [statement.statements]
        case ast.BranchingStatement():
            return [statement.if_block, statement.else_block]
        case ast.SwitchStatement(cases=cases, default=default):
            return [*(one.statements for _, one in cases), default.statements if default else []]
    return []


def holds(statement: ast.QASMNode, wanted: type | UnionType) -> bool:
    """Whether it, or a statement at any depth inside it, is of that class."""
    inside = itertools.chain.from_iterable(blocks_of(statement))
    return isinstance(statement, wanted) or any(holds(one, wanted) for one in inside)


def members_of(loop: ast.ForInLoop, scope: Scope) -> Sequence[Value] | range:
    match loop.set_declaration:
        case ast.RangeDefinition() as members:
            return scope.range(members)
        case ast.DiscreteSet(values=members):
            return [scope.value(one) for one in members]
    return scope.parts(scope.value(loop.set_declaration))


def rounds_of(loop: ast.ForInLoop | ast.WhileLoop, scope: Scope) -> Iterator[Scope]:
    if isinstance(loop, ast.WhileLoop):
        rounds = 0
        while truth(scope.value(loop.while_condition)):
            # One round is run first, since a measurement in it may make the condition unknown.
            if (rounds := rounds + 1) == 2 and not holds(loop, Jump | ast.ClassicalAssignment):
                raise ValueError("this loop never ends, as nothing in it changes its condition.")
            yield scope.inner({})
        return
    type = scope.type(loop.type)
    members: Iterable[Value | int] = members_of(loop, scope)
    for member in members:
        value = Value(INT, member) if isinstance(member, int) else member
        yield scope.inner({loop.identifier.name: converted(value, type)})


def _chosen(statement: ast.QASMNode, scope: Scope) -> Sequence[ast.QASMNode]:
    blocks = blocks_of(statement)
    if isinstance(statement, ast.BranchingStatement):
        return blocks[0 if truth(scope.value(statement.condition)) else 1]
    if isinstance(statement, ast.SwitchStatement):
        target = scope.integer(statement.target)
        for (labels, _), block in zip(statement.cases, blocks, strict=False):
            if target in map(scope.integer, labels):
                return block
    return blocks[-1]
