"""OpenQASM 3 text as a syntax tree, by the language's reference parser."""

import re

from antlr4 import CommonTokenStream, InputStream, PredictionMode
from antlr4.error.ErrorListener import ErrorListener
from antlr4.error.Errors import ParseCancellationException
from antlr4.error.ErrorStrategy import BailErrorStrategy
from openqasm3 import ast, parser

from .qasm3_runs import STAND_IN, Runs
from .qasm_source import MAX_DEFINITIONS, MAX_OPERATORS, Source

_STATEMENT = re.compile(r"\s*+((?:#?pragma\b.*)|([^;{}]*+))")
_UNTYPED_LOOP = re.compile(r"\bfor\s++\w++\s++in\b")


def parse(source: Source) -> list[ast.QASMNode]:
    if not source.text.strip():
        return []
    _check_limits(source)
    runs = Runs(source.text, parse_fragment)
    statements = _tree(runs.text, source)
    return statements if runs.restore(statements) else _tree(source.text, source)


def parse_fragment(text: str) -> list[ast.QASMNode] | None:
    """The statements in a piece of a program, or `None` if it has a syntax error."""
    try:
        return _tree(text, Source.of_text(""))
    except ValueError:
        return None


def _check_limits(source: Source) -> None:
    """Those that need no parsing, which would be slow to reach them."""
    text = source.text
    for count, found in enumerate(re.finditer(r"\bgate\s", text)):
        if count == MAX_DEFINITIONS:
            problem = f"the program defines more than the limit of {MAX_DEFINITIONS:,} gates."
            raise source.error(text.count("\n", 0, found.start()) + 1, problem)
    for found in _STATEMENT.finditer(text):
        long = found[2] if found.end(2) - found.start(2) > MAX_OPERATORS else ""
        if sum(map(long.count, "+-*/^(@")) > MAX_OPERATORS:
            problem = f"a statement passes the limit of {MAX_OPERATORS:,} operators."
            raise source.error(text.count("\n", 0, found.start(1)) + 1, problem)


def _tree(text: str, source: Source) -> list[ast.QASMNode]:
    """`openqasm3.parse`, but quiet, with an error's line, and in ANTLR's much faster mode."""

    class Listener(ErrorListener):
        def syntaxError(self, _: object, __: object, line: int, column: int, *___: object) -> None:
            character = text.split("\n")[line - 1][column : column + 1]
            raise parser.QASM3ParsingError(f"did not expect the character {character!r}", line)

    lexer = parser.qasm3Lexer(InputStream(text))
    lexer.removeErrorListeners()
    lexer.addErrorListener(Listener())
    reader = parser.qasm3Parser(CommonTokenStream(lexer))
    reader.removeErrorListeners()
    reader._errHandler = BailErrorStrategy()
    reader._interp.predictionMode = PredictionMode.SLL
    try:
        tree = reader.program()
        return parser.QASMNodeVisitor().visitProgram(tree).statements
    except ParseCancellationException as error:
        token = error.args[0].offendingToken
        shown = "the end" if token.type == token.EOF else repr(token.text[:80])
        shown = "a gate" if STAND_IN in shown else shown
        remedy = "Is a semicolon or a bracket missing before it?"
        if _UNTYPED_LOOP.search(text.split("\n")[token.line - 1]):
            remedy = "Give the loop's variable a type, as in 'for int i in [0:3]'."
        raise source.error(token.line, f"did not expect {shown}. {remedy}") from None
    except parser.QASM3ParsingError as error:
        found = re.fullmatch(r"(?:L([0-9]+)(?::C[0-9]+)?: )?(.*)", str(error), re.DOTALL)
        assert found
        raise source.error(int(found[1] or 1), f"{found[2]}.") from None
    except RecursionError:
        raise ValueError(f"{source.name} nests too deeply. Write its angles as numbers.") from None
    except ValueError:
        raise ValueError(f"{source.name} holds a number that is far too long.") from None
