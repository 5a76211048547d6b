"""The grammar of a line of terms, such as `0.5 [X0 Z1] + 0.25 Z2` or `XZI,0.5`."""

import re
from typing import NamedTuple

NOTHING = re.compile(r"[\s,;]*+(?:\+|[-=*_~]{3,}+)?+[\s,;]*+")
REAL = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[ed][-+]?[0-9]++)?+"

_NUMBER = rf"{REAL}(?:j|[-+]{REAL}j)?+"
_ENCLOSED = rf"\(\s*+(?P<enclosed>[-+]?{REAL}(?:j|\s*+[-+]\s*+{REAL}j)?+)\s*+\)"
_WORD = r"[ixyz]_?+[0-9]++(?:[\s*]*+[ixyz]_?+[0-9]++)*+|[ixyz]++"
_TERM = re.compile(
    rf"""\s*+(?P<sign>\+\s*+[-+]?+|-\s*+-?+|)\s*+
    (?:(?P<number>{_NUMBER})|{_ENCLOSED})?+
    (?:\s*+(?P<separator>[*,;])?+\s*+(?:\[\s*+(?P<bracketed>{_WORD}|)\s*+\]|(?!(?<=[0-9.])i+\b)(?P<plain>{_WORD}))
      |(?=[-+\s,;]|$))""",
    re.IGNORECASE | re.VERBOSE,
)
_WORD_FIRST = re.compile(
    rf"""(?:(?P<word>{_WORD})(?:\s*+[,;:]|\s)|[,;])\s*+
    (?:(?P<number>[-+]?+{_NUMBER})|(?!\([0-9.]++\)){_ENCLOSED})[\s,;]*+""",
    re.IGNORECASE | re.VERBOSE,
)


class Term(NamedTuple):
    line: int
    coefficient: complex
    word: str
    form: str = "plain"
    """`"bracketed"`, `"plain"`, `"word first"`, or `"bare"` for a number alone."""


class LineError(Exception):
    """Its arguments are a line's number, and what is wrong there."""


def terms_of_line(number: int, line: str, begins_a_term: bool = True) -> list[Term]:
    """All of its terms, or none if any part of it is something else.

    Unless `begins_a_term`, a word at its start may be the rest of a term from the line above.
    """
    if row := _WORD_FIRST.fullmatch(line):
        coefficient = _value(row["number"] or row["enclosed"], False, False)
        return [Term(number, coefficient, _word(row["word"] or ""), "word first")]
    matches: list[re.Match[str]] = []
    while not NOTHING.fullmatch(line, position := matches[-1].end() if matches else 0):
        match = _TERM.match(line, position)
        if not match or match.lastgroup == "sign":  # it has neither a number nor a word
            return []
        matches.append(match)
    terms = [_term(number, match) for match in matches]
    forms = [term.form for term in terms]
    for at, (match, form) in enumerate(zip(matches, forms, strict=True)):
        is_joined = not at or bool(match["sign"])
        if match["number"] or match["enclosed"]:
            is_clear = is_joined or forms[at - 1] == form == "bracketed"
        elif form == "plain":
            # Its coefficient is 1 in a sum. Alone it may have lost one, and in "X0 - 0.5" that
            # may follow it.
            is_in_sum = at > 0 or ("plain" in forms[1:] and (begins_a_term or bool(match["sign"])))
            is_clear = is_joined and is_in_sum and not match["separator"]
        else:
            # OpenFermion reads "[X0]" as 1 [X0], but in "2 [X0] [X1]" a product may be meant.
            is_clear = is_joined
        if at and forms[at - 1] == "bare":
            is_clear = is_clear and form != "bare" and not _may_end_a_number(match, len(terms))
            terms[at - 1] = terms[at - 1]._replace(form="plain")
        if not is_clear:
            return []
    return terms


def _term(number: int, match: re.Match[str]) -> Term:
    form = next((name for name in ("bracketed", "plain") if match[name] is not None), "bare")
    digits = match["number"] or match["enclosed"] or "1"
    coefficient = _value(digits, match["sign"].count("-") == 1, bool(match["number"]))
    return Term(number, coefficient, "" if form == "bare" else _word(match[form]), form)


def _may_end_a_number(match: re.Match[str], terms_on_line: int) -> bool:
    """After a number alone. In "0.5 + 0j Z0" and "0.5 -0.1 Z0", the two may be one coefficient."""
    is_column = terms_on_line == 2 and re.match(r"\s*+[-+][0-9.]", match[0])
    return bool(is_column) or (match["number"] or "").lower().endswith("j")


def _word(text: str) -> str:
    return text.replace("*", " ").replace("_", "") if text.strip("iI") else ""


def _value(digits: str, negative: bool, sign_is_attached: bool) -> complex:
    """In `-1+2j` the minus belongs to the 1, and in `-(1+2j)` to the whole."""
    text = "".join(digits.lower().replace("d", "e").split())
    if negative and sign_is_attached:
        return complex("-" + text)
    return -complex(text) if negative else complex(text)
