"""Reads an operator that was printed as Python data, such as `[('ZI', 0.5), ('XX', -1.0)]`."""

import ast
import re
from collections.abc import Iterator

from .python_syntax import terms_of_source
from .terms import LineError, Term

LITERAL = re.compile(r"""SparsePauliOp[(.]|\{|\[\s*+(?:[(\[]|$)|\(\s*+(['"])[IXYZ]*+\1\s*+,""")
"""Matches the start of one."""

_FORM = "Write the terms as in [('ZI', 0.5), ('XX', -1.0)], and start any other line with #."
_NUMPY_NUMBER = re.compile(r"(?:float|complex|int)[0-9]*+")


def terms_of_literal(lines: list[tuple[int, str]]) -> list[Term]:
    source = "\n".join(line for _, line in lines)
    if source.startswith("("):  # pairs that were printed one to a line, perhaps with no commas
        source = "[" + re.sub(r"\)$", "),", source, flags=re.MULTILINE) + "]"
    return terms_of_source(source, [number for number, _ in lines], _terms, _FORM)


def _terms(tree: ast.expr) -> list[Term]:
    terms = [Term(weight.lineno, _number(weight), word) for word, weight in _pairs(tree)]
    if not terms:
        raise LineError(1, f"It is empty. {_FORM}")
    return terms


def _pairs(tree: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Each word, with its coefficient."""
    match tree:
        case ast.Call(
            func=ast.Attribute(value=ast.Name("SparsePauliOp"), attr="from_list"),
            args=[ast.List() as listed],
            keywords=[],
        ):
            yield from _pairs(listed)
        case (
            ast.Call(
                func=ast.Name("SparsePauliOp"),
                args=[ast.List(words)],
                keywords=[ast.keyword("coeffs", ast.List(weights))],
            )
            | ast.Call(
                func=ast.Name("SparsePauliOp"),
                args=[ast.List(words), ast.List(weights)],
                keywords=[],
            )
        ):
            if len(words) != len(weights):
                raise LineError(
                    weights[-1].lineno if weights else 1,
                    f"It has {len(words)} words, but not as many coefficients. NumPy prints ... in "
                    "place of most of a long array: print op.to_list() instead.",
                )
            yield from zip(map(_word, words), weights, strict=True)
        case ast.Dict():
            pairs = zip(tree.keys, tree.values, strict=True)
            yield from ((_word(key or tree), weight) for key, weight in pairs)
        case ast.List():
            yield from map(_pair, tree.elts)
        case _:
            raise LineError(tree.lineno, _FORM)


def _pair(node: ast.expr) -> tuple[str, ast.expr]:
    match node.elts if isinstance(node, ast.Tuple | ast.List) else None:
        case [word, weight]:
            return _word(word), weight
        case [ast.Constant(str(letters)), ast.List(wires), weight] if len(letters) == len(wires):
            return " ".join(map(_factor, letters, wires)), weight  # Qiskit's to_sparse_list()
    raise LineError(node.lineno, _FORM)


def _word(node: ast.expr) -> str:
    match node:
        case ast.Constant(str(word)):
            return word if word.strip("iI") else ""
        case ast.Tuple(factors):  # a key of OpenFermion's `terms`
            return " ".join(map(_wire_and_letter, factors))
    raise LineError(node.lineno, _FORM)


def _wire_and_letter(node: ast.expr) -> str:
    match node:
        case ast.Tuple([wire, ast.Constant(str(letter))]):
            return _factor(letter, wire)
        case ast.Tuple([ast.Constant(int()), ast.Constant(int())]):
            raise LineError(node.lineno, "This is a fermionic term. Map it to qubits first.")
    raise LineError(node.lineno, _FORM)


def _factor(letter: str, wire: ast.expr) -> str:
    match wire:
        case ast.Constant(int(index)) if letter in ("I", "X", "Y", "Z") and index < 10**9:
            return f"{letter}{index}"
    raise LineError(wire.lineno, _FORM)


def _number(node: ast.expr) -> complex:
    match node:
        case ast.Call(func=ast.Attribute(attr=name), args=[inner]) if _NUMPY_NUMBER.fullmatch(name):
            return _number(inner)
    try:
        value = ast.literal_eval(node)
        if type(value) in (int, float, complex):
            return complex(value)
    except (ValueError, TypeError, OverflowError):
        pass
    raise LineError(node.lineno, "A coefficient is not a finite number. Give one for each word.")
