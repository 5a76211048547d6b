"""Reads an operator as PennyLane prints it, such as `0.5 * (X(0) @ Z(1)) + -1 * Z(2)`.

Python's parser is given `[0, + -1]` for that: each plain term becomes its index in a list, and each
sum a tuple. A sum left as it is would make a tree as deep as it is long.
"""

import ast
import re

from .python_syntax import terms_of_source
from .terms import REAL, LineError, Term

FACTOR = re.compile(r"\b[IXYZ]\([0-9\[')]")
MAX_LETTERS = 64 << 20

_ADVICE = (
    'Write a term as "0.5 * (X(0) @ Z(1))", with numbers for wires, and start any other line '
    "with #."
)
_NUMBER = rf"(?i:{REAL})j?+"
_WORD = r"[XYZ]\([0-9]++\)(?:\s*+@\s*+[XYZ]\([0-9]++\))*+"
_OPERAND = re.compile(
    rf"""(?:(?P<weight>{_NUMBER})\s*+\*\s*+)?(?P<word>{_WORD}|\({_WORD}\))|(?P<number>{_NUMBER})
    |I(?:\((?:[0-9]*+|\[[0-9, ]*+\])\))?+|(?P<unknown>[^-+*@()\s])""",
    re.VERBOSE,
)
# After an operand, a sign or a new line begins the next term.
_END_OF_TERM = re.compile(r"(?<=[0-9)])(?=\s*+[-+]|[^\S\n]*+\n\s*+[0-9(])")
_ONLY_LETTERS_AND_WIRES = str.maketrans("@)", "  ", "(")


def terms_of_expression(lines: list[tuple[int, str]]) -> list[Term]:
    operator = _Operator()
    source = "\n".join(operator.indexed(*line) for line in lines)
    if source.endswith(tuple("+-*@")) or source.count("(") > source.count(")"):
        raise LineError(lines[-1][0], "The operator is not complete. Was the file cut short?")
    source = f"[{_END_OF_TERM.sub(',', source)}]"
    return terms_of_source(source, [number for number, _ in lines], operator.terms, _ADVICE)


class _Operator:
    def __init__(self) -> None:
        self._operands: list[tuple[complex, str]] = []
        self._letters = 0

    def indexed(self, number: int, line: str) -> str:
        def index(match: re.Match[str]) -> str:
            if match["unknown"]:
                raise LineError(number, f"Did not expect {match[0]!r}. {_ADVICE}")
            weight = (match["weight"] or match["number"] or "1").lower().replace("d", "e")
            word = (match["word"] or "").translate(_ONLY_LETTERS_AND_WIRES)
            self._operands.append((complex(weight), word))
            return f" {len(self._operands) - 1}"

        return _OPERAND.sub(index, line)

    def terms(self, node: ast.expr) -> list[Term]:
        match node:
            case ast.Constant(int(index)):
                return [Term(node.lineno, *self._operands[index])]
            case ast.UnaryOp(ast.UAdd()):
                return self.terms(node.operand)
            case ast.UnaryOp(ast.USub()):
                return self._product([Term(node.lineno, -1, "")], self.terms(node.operand))
            case ast.BinOp(op=ast.Mult() | ast.MatMult()):
                return self._product(self.terms(node.left), self.terms(node.right))
            case ast.Tuple() | ast.List() if node.elts:
                terms = [term for part in node.elts for term in self.terms(part)]
                if any(term.word for term in terms):
                    return terms
                return [Term(node.lineno, sum(term.coefficient for term in terms), "")]  # (1+0j)
        raise LineError(node.lineno, f"Did not expect this. {_ADVICE}")

    def _product(self, left: list[Term], right: list[Term]) -> list[Term]:
        self._letters += len(right) * _size(left) + len(left) * _size(right)
        if self._letters > MAX_LETTERS:
            raise LineError(right[-1].line, "Its products are too large. Print qml.simplify(H).")
        return [
            Term(b.line, a.coefficient * b.coefficient, a.word + b.word)
            for a in left
            for b in right
        ]


def _size(terms: list[Term]) -> int:
    """Its letters, and a share for each term, so that the limit bounds the time as well."""
    return sum(len(term.word) + 8 for term in terms)
