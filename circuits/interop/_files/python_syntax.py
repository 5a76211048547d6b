"""Parses text with Python's `ast` module, for the forms that share its syntax. Nothing runs."""

import ast
import itertools
import re
from collections.abc import Callable

from .terms import LineError, Term

MAX_TOKENS = 2_000_000
"""The parser takes a few hundred bytes for each."""


def terms_of_source(
    source: str, numbers: list[int], read: Callable[[ast.expr], list[Term]], advice: str
) -> list[Term]:
    """The terms that `read` finds in the tree of `source`.

    `numbers` gives the file's line for each line of `source`. `read` counts lines as the tree does,
    and both its terms and its errors are renumbered here.
    """
    try:
        if next(itertools.islice(re.finditer(r"[\w.]++|\S", source), MAX_TOKENS, None), None):
            raise LineError(1, 'It is too long for this form. Write lines such as "0.5 X0 Z1".')
        terms = read(ast.parse(source, mode="eval").body)
        return [term._replace(line=numbers[term.line - 1]) for term in terms]
    except LineError as error:
        line, problem = error.args
    except SyntaxError as error:
        line, problem = error.end_lineno or error.lineno or 1, f"Did not expect this. {advice}"
        if "nested" in error.msg:
            problem = "It nests too deeply. Multiply it out."
        elif "never closed" in error.msg:
            line, problem = len(numbers), "It is not complete. Was the file cut short?"
    except (RecursionError, MemoryError):  # the latter is how the parser reports a full stack
        line, problem = 1, "It nests too deeply. Multiply it out."
    raise LineError(numbers[min(line, len(numbers)) - 1], problem)
