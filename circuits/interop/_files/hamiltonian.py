"""Reads a sum of Pauli words from text. Every line is terms, a comment, a title or an error."""

import cmath
import re
from collections.abc import Iterator
from typing import Literal, get_args

from ..._base.pauli_words import Word
from ..._measure.pauli_sum import PauliSum
from .expression import FACTOR, terms_of_expression
from .literals import LITERAL, terms_of_literal
from .terms import NOTHING, LineError, Term, terms_of_line
from .text import FilePath, read_lines
from .titles import is_title

QubitOrder = Literal["left-to-right", "right-to-left"]
_Lines = list[tuple[int, str]]
"""Each with its number in the file."""

MAX_BYTES = 32 << 20

_COMMENT = re.compile(r"#.*|//.*|^[\s\"]*+%.*")
_NAMED = re.compile(
    r"(?:H(?:_\w++)?+|(?i:(?:the |qubit[ _]?)?+(?:ham\w*+|op\w*+)(?: is)?+))\s*+[:=]\s*+"
)

_PARENTHESES = "In a spreadsheet, parentheses may mean a minus. Write the number without them."
_NO_COEFFICIENT = "The coefficient is missing. Write it before its word, even if it is 1."

# Lines that would pass for a comment, a title or another term.
_REFUSED = [
    (
        re.compile(r"(?i:Fermion|Boson|Quad|Majorana|Interaction)(?i:Operator):?+\s*+(?:#|$)"),
        "Only a QubitOperator can be read. Map it to qubits first.",
    ),
    (
        re.compile(r"#(?:N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)"),
        "A spreadsheet's error stands in place of the coefficient. Mend its cell.",
    ),
    (re.compile(r"\([0-9.]++\)\s*+[,;]"), _PARENTHESES),
]

_CAUSES = [
    (r"\[[^\[\]]*+$", "A bracket is not closed. Was the file cut short?"),
    (r"\ufffd", "It holds bytes that are not UTF-8. Save the file as UTF-8."),
    (r"\b[0-9]++,[0-9]", "A comma in a number is ambiguous. Use a decimal point, and no commas."),
    (r"\b(?:nan|inf|infinity)j?\b", "Coefficients must be finite."),
    (r"[0-9]\^|\[[0-9 ]++\]", "This is a fermionic term. Map it to qubits first (Jordan-Wigner)."),
    (r"-\s*+$", "It ends in a minus. Put the sign on the line of its coefficient."),
    (r"^```", "This is Markdown's fence. Delete the line."),
    (r"^[-+]?+[\s,;]*+[ixyz][ixyz0-9 ]*+(?:[-+]|[\s,;:]*+$)", _NO_COEFFICIENT),
    (r"[,;]\s*+\([0-9.]++\)", _PARENTHESES),
    (r"^[-+(.0-9ixyz][^,;]*+[,;][^,;]++[,;]\s*+[^\s,;]", "It has a third column. Delete that."),
]
_FORM = (
    'Write a term as "0.5 [X0 Z1]" or "0.5 X0 Z1" and a constant as "0.5 []", and start any '
    "other line with #."
)
_LONE_NUMBER = (
    "A number with no Pauli word is ambiguous here. If it is a constant, follow it with []. "
    "If not, restore its word or start the line with #."
)


def read_hamiltonian(path: FilePath, *, qubit_order: QubitOrder | None = None) -> PauliSum:
    """Read a `PauliSum` from a text file of up to 32 MiB.

    The file may hold what OpenFermion, PennyLane or Qiskit prints for an operator, or terms such as
    `0.5 X0 Z1` and `XZI,0.5`, on one line or many. Words with no wire numbers need `qubit_order`:
    `"left-to-right"` if the first letter is wire 0, or `"right-to-left"`, as in Qiskit, if the last
    is. A printed `SparsePauliOp` needs none. Repeated words are added together. Blank lines,
    comments and a title are skipped. Anything else raises a `ValueError` that names its line.
    """
    if qubit_order not in (None, *get_args(QubitOrder)):
        raise ValueError(
            f'Got qubit_order={qubit_order!r}. Give "left-to-right" or "right-to-left".'
        )
    lines = read_lines(path, MAX_BYTES)
    try:
        titles, body = _titles_and_body(lines, dense=qubit_order is not None)
        if not body:
            raise ValueError(f"{path} holds no terms. {_FORM}")
        if body[0][1].startswith("SparsePauliOp"):
            if qubit_order == "left-to-right":
                problem = "A SparsePauliOp reads from right to left. Leave qubit_order out."
                raise LineError(body[0][0], problem)
            qubit_order = "right-to-left"
        return _summed(list(_with_wires(_terms(titles, body), qubit_order)))
    except LineError as error:
        number, problem = error.args
        text = lines[number - 1].strip()
        shown = repr(text[:80]) + "..." * (len(text) > 80)
        raise ValueError(f"{path}, line {number}: cannot read {shown}. {problem}") from None


def _titles_and_body(lines: list[str], dense: bool) -> tuple[_Lines, _Lines]:
    """The lines that are skipped as a title, and those that must hold terms."""
    titles: _Lines = []
    body: _Lines = []
    for number, raw in enumerate(lines, 1):
        text = _unquoted(raw)
        if problem := next((cause for sign, cause in _REFUSED if sign.match(text)), None):
            raise LineError(number, problem)
        line = _COMMENT.sub("", raw).strip()
        if not body and (name := _NAMED.match(line)) and _is_operator(line[name.end() :]):
            line = line[name.end() :]
        if NOTHING.fullmatch(text := _unquoted(line)):
            continue
        if body or LITERAL.match(line) or not is_title(text, dense):
            body.append((number, line))
        else:
            titles.append((number, text))
    return titles, body


def _unquoted(line: str) -> str:
    """Spreadsheets put quotes around cells."""
    return line.replace('"', " ").strip()


def _is_operator(text: str) -> bool:
    """After `H =`. A number alone is not one: it may be an energy that is no part of the sum."""
    has_word = any(term.word for term in terms_of_line(0, text))
    return has_word or text == "(" or bool(LITERAL.match(text) or FACTOR.search(text))


def _terms(titles: _Lines, body: _Lines) -> list[Term]:
    if LITERAL.match(body[0][1]):
        return terms_of_literal(body)
    body = [(number, _unquoted(line)) for number, line in body]
    if re.fullmatch(r"[0-9]++[\s,;]*+", body[0][1]):
        raise LineError(body[0][0], _LONE_NUMBER)
    if FACTOR.search(next((line for _, line in body if re.search(r"[XYZ]|I\(", line)), "")):
        return terms_of_expression(body)
    terms: list[Term] = []
    above = "+"
    for number, line in body:
        if not (found := terms_of_line(number, line, begins_a_term=above.endswith("+"))):
            causes = (cause for sign, cause in _CAUSES if re.search(sign, line, re.IGNORECASE))
            raise LineError(number, next(causes, _FORM))
        terms += found
        above = line
    _refuse_ambiguous(terms, titles)
    return terms


def _refuse_ambiguous(terms: list[Term], titles: _Lines) -> None:
    """Lines that can be read alone, but that probably mean something else beside the others."""
    if turned := [term for term in terms if term.form == "word first"]:
        if usual := [term for term in terms if term.form != "word first"]:
            problem = "Only some lines put the coefficient before its word. Use one order for all."
            raise LineError(min(turned, usual, key=len)[0].line, problem)
        if not (width := max(len(term.word) for term in terms)):
            raise LineError(terms[0].line, _LONE_NUMBER)
        for number, title in titles:
            if re.match(rf"[IXYZ]{{{width}}}\b", title):
                problem = "If this is a term, give it a number. If not, start the line with #."
                raise LineError(number, problem)
    bare = next((term for term in terms if term.form == "bare"), None)
    forms = {term.form for term in terms}
    if bare and ("bracketed" in forms or (forms == {"bare"} and len(terms) > 1)):
        raise LineError(bare.line, _LONE_NUMBER)


def _with_wires(terms: list[Term], qubit_order: QubitOrder | None) -> Iterator[Term]:
    """Dense words get their wires. They must be all of one length, or a line was cut short."""
    first = next((term.word for term in terms if term.word), "")
    for term in terms:
        word = term.word
        if word.isalpha() and qubit_order is None:
            raise LineError(
                term.line,
                "Pauli letters with no wires are ambiguous, as libraries order them both ways. "
                'Pass qubit_order="left-to-right" if the first is wire 0, or "right-to-left", as '
                "in Qiskit.",
            )
        if word and (word.isalpha() or first.isalpha()):
            if len(word) != len(first) or word.isalpha() != first.isalpha():
                raise LineError(
                    term.line,
                    f"The first word is {first[:40]}. Give all words wires, or all of them the "
                    "same number of letters.",
                )
            if word[0] == "i" and not word.islower():
                raise LineError(term.line, "A leading i is a phase. Move it into the coefficient.")
            letters = word if qubit_order == "left-to-right" else word[::-1]
            word = " ".join(f"{x}{wire}" for wire, x in enumerate(letters) if x not in "iI")
        yield term._replace(word=word)


def _summed(terms: list[Term]) -> PauliSum:
    totals: dict[Word, complex] = {}
    complex_at: dict[Word, int] = {}
    for term in terms:
        try:
            word = Word.parse(term.word)
        except ValueError as error:
            raise LineError(term.line, str(error)[-200:]) from None
        totals[word] = totals.get(word, 0) + term.coefficient
        if not cmath.isfinite(totals[word]):
            raise LineError(term.line, "The coefficient is too large for float64. Rescale it.")
        if term.coefficient.imag:
            complex_at.setdefault(word, term.line)

    # Mapping fermions to qubits leaves imaginary parts the size of rounding errors.
    # A constant may be far larger than the rest, and so says little about them.
    scale = max(abs(total.real) * (1 if word.support else 1e-5) for word, total in totals.items())
    for word, line in complex_at.items():
        if abs(totals[word].imag) > 1e-8 * max(scale, abs(totals[word].real)):
            raise LineError(
                line,
                f"The coefficients of [{word}] add up to {totals[word]}, so the operator is not "
                "Hermitian. Give real coefficients.",
            )
    return PauliSum([total.real for total in totals.values()], [str(word) for word in totals])
