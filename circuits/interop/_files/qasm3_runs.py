"""Spares the reference parser the long runs of gate calls that make up most exported files.

That parser is slow, and such calls mostly differ in their digits alone: `rz(0.25) q[3];` and
`rz(1.5) q[12];` share the shape `rz(0.0) q[0];`. So each shape is parsed once, and its tree is
copied with each call's own numbers. No grammar is repeated here. The parser says what a shape
means, and, from the stand-ins that it is given in place of a run, where that run belongs.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from openqasm3 import ast

Parser: TypeAlias = Callable[[str], list[ast.QASMNode] | None]
"""Gives `None` for text that it cannot parse."""
_Template: TypeAlias = Callable[[list[str]], Any]
"""Builds a tree, or part of one, from the words of a call that have digits in them."""

STAND_IN = "run_of_gate_calls"

_LONGEST_CALL = 2_000
_AFTER_SEMICOLON = re.compile(rf"(?<=;)\s*+([^;{{}}\"']{{1,{_LONGEST_CALL}}}+;)")
_DIGITS = re.compile(r"[0-9]++")
# A decimal number, or a name with a digit in it. No keyword has one.
_NUMBERED_WORD = re.compile(
    r"""(?<![\w$.])(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+(?![\w$.])
    |(?:\$|[^\W0-9]++)[0-9]\w*+)""",
    re.VERBOSE,
)


class _Call(NamedTuple):
    template: _Template
    match: re.Match[str]
    line: int


class Runs:
    """`text` is the program in which each run is cut down to a stand-in at either end."""

    def __init__(self, program: str, parser: Parser) -> None:
        self._runs = [] if STAND_IN in program else list(_runs(program, parser))
        self._restored = 0
        pieces, position = [], 0
        for index, run in enumerate(self._runs):
            start, end = run[0].match.start(1), run[-1].match.end()
            lines = "\n" * program.count("\n", start, end)
            stand_in = f"{STAND_IN} ${index};"
            pieces += [program[position:start], stand_in, lines, stand_in]
            position = end
        self.text = "".join([*pieces, program[position:]])

    def restore(self, statements: list[ast.QASMNode]) -> bool:
        """Puts the calls into the tree of `text`. Returns whether every run had a place there.

        A run has one if both its stand-ins came out side by side, as plain statements. They do not
        if it began in a string, a pragma or an annotation.
        """
        if self._runs:
            self._restore_within(statements)
        return self._restored == len(self._runs)

    def _restore_within(self, item: object) -> None:
        if isinstance(item, ast.QASMNode):
            item = tuple(vars(item).values())
        if not isinstance(item, list | tuple):
            return
        found: list[object] = []
        for index, group in itertools.groupby(item, _run_index):
            members = list(group)
            if index is not None and len(members) == 2:
                found += map(_tree_of, self._runs[index])
                self._restored += 1
                continue
            for member in members:
                self._restore_within(member)
            found += members
        if isinstance(item, list):
            item[:] = found


def _run_index(node: object) -> int | None:
    match node:
        case ast.QuantumGate(name=name, qubits=[ast.Identifier(name=index)], annotations=[]):
            return int(index[1:]) if name.name == STAND_IN else None
    return None


def _runs(program: str, parser: Parser) -> Iterator[list[_Call]]:
    run: list[_Call] = []
    line, counted = 1, 0
    for match in _AFTER_SEMICOLON.finditer(program):
        if (template := _template(_DIGITS.sub("0", match[1]), parser)) is None:
            continue
        if run and run[-1].match.end() != match.start():
            yield run
            run = []
        line += program.count("\n", counted, counted := match.start(1))
        run.append(_Call(template, match, line))
    if run:
        yield run


@functools.lru_cache(maxsize=4096)
def _template(shape: str, parser: Parser) -> _Template | None:
    """For a gate call. It is parsed with `k` for the digits of its `k`th word that has any."""
    if "0" in _NUMBERED_WORD.sub("", shape):
        return None  # such as 0x1F or 10ns
    count = itertools.count()

    def marked(word: re.Match[str]) -> str:
        mark = str(next(count))
        return mark if word[0][0] in "0." else word[0].replace("0", mark)

    match parser(_NUMBERED_WORD.sub(marked, shape)):
        case [ast.QuantumGate(annotations=[]) | ast.QuantumPhase(annotations=[]) as call]:
            marks: list[int] = []
            template = _copier(call, marks)
            # A mark that was not found is in a number with a unit, such as `10 ns`.
            return template if len(marks) == next(count) else None
    return None


def _copier(item: object, marks: list[int]) -> _Template:
    """Adds each mark that it finds to `marks`."""
    match item:
        case ast.IntegerLiteral(value=mark):
            marks.append(mark)
            return lambda words: _literal(words[mark])
        case ast.Identifier(name=name) if digits := _DIGITS.search(name):
            marks.append(mark := int(digits[0]))
            return lambda words: ast.Identifier(words[mark])
        case list():
            parts = [_copier(one, marks) for one in item]
            return lambda words: [part(words) for part in parts]
        case ast.QASMNode() if not isinstance(item, ast.Identifier):
            fields = [field.name for field in dataclasses.fields(item) if field.init]
            parts = [_copier(getattr(item, field), marks) for field in fields]
            return lambda words: type(item)(*[part(words) for part in parts])
    return lambda _: item


def _literal(word: str) -> ast.Expression:
    return ast.IntegerLiteral(int(word)) if word.isdigit() else ast.FloatLiteral(float(word))


def _tree_of(call: _Call) -> ast.QASMNode:
    tree = call.template(_NUMBERED_WORD.findall(call.match[1]))
    tree.span = ast.Span(call.line, 0, call.line, 0)
    return tree
