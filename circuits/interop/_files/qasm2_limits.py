"""Sizes up an OpenQASM 2 program before it is parsed: a few lines can stand for 2^100 gates.

Syntax is left to the parser. A statement that makes no sense here counts as one gate.
"""

import bisect
import re

from .qasm_source import MAX_BITS, MAX_DEFINITIONS, MAX_GATES, MAX_OPERATORS, Source

_CHARACTERS_PER_GATE = 200
_BITS_PER_GATE = 4

_INCLUDE = re.compile(r"""\binclude\s*+["'](?!qelib1\.inc["'])([^"'\n]*+)["']\s*+;""")
_STATEMENT = re.compile(r"\s*+(?P<text>(?P<head>\w*+)(?P<rest>[^;{}]*+))(?P<end>[;{}]|\Z)")
_CONDITIONAL = re.compile(
    r"\s*+\(\s*+(?P<register>\w++)[^()]*+\)\s*+(?P<text>(?P<head>(?!if\b)\w++)(?P<rest>.*))(?P<end>)",
    re.DOTALL,
)
_REGISTER = re.compile(r"\s*+(\w++)\s*+\[\s*+([0-9]++)")
_WHOLE_REGISTER = re.compile(r"\b(\w++)\s*+(?!\[)")
# Qiskit's parser panics on an index or a version that overflows a machine word.
_HUGE_INTEGER = re.compile(r"(?:\[|OPENQASM)\s*+(?:[0-9]++\.)?[0-9]{19}")
# It also leaves the number of angles unchecked where a gate has no parentheses.
_LEGACY_WITH_ANGLES = "U u u0 u1 u2 u3 p rx ry rz cu cu1 cu3 cp crx cry crz rxx rzz delay"
# PennyLane writes these. Version 2 has no global phase, and no controls that could expose one.
_GLOBAL_PHASE = re.compile(r"(?<=;)(\s*+)gphase\([^;{}()\n]*+\)(?: *+\w++\[[0-9]++\],?+)*+ *+;")
_OWN_PHASE = re.compile(r"\b(?:gate|opaque)\s++gphase\b")


def _with_includes(source: Source) -> str:
    def included(match: re.Match[str]) -> str:
        """On one line, so that the lines after it keep their numbers."""
        line = source.text.count("\n", 0, match.start()) + 1
        return _with_includes(source.included(match[1], line)).replace("\n", " ")

    return _INCLUDE.sub(included, source.text)


class CheckedSource:
    """A program's `text`, with no comments and its includes in place. Raises if it is too large."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self._gates = self._definitions = 0
        self._bits = dict.fromkeys(MAX_BITS, 0)
        self._registers: dict[str, int] = {}
        self.expansions: dict[str, int] = {}
        """How many gates each definition stands for."""
        self._with_angles = dict.fromkeys(_LEGACY_WITH_ANGLES.split(), True)
        self.end_of_definitions = 0
        self._open_definition: str | None = None
        self._instruction_ends, self._lines = [0], [1]

        text = _with_includes(source)
        self.text = text = text if _OWN_PHASE.search(text) else _GLOBAL_PHASE.sub(r"\1", text)
        line, position = 1, 0
        for statement in _STATEMENT.finditer(text):
            line += text.count("\n", position, position := statement.start("text"))
            if problem := self._count(statement, line):
                raise source.error(line, problem)

    def place_of(self, instruction: int) -> str:
        """The file and line that the parsed circuit's instruction came from."""
        statement = bisect.bisect_right(self._instruction_ends, instruction)
        return f"{self.name}, line {self._lines[min(statement, len(self._lines) - 1)]}"

    def _count(self, statement: re.Match[str], line: int) -> str | None:
        head, rest = statement["head"], statement["rest"]
        if head in MAX_BITS and (register := _REGISTER.match(rest)):
            self._registers[register[1]] = size = int(register[2][:30])
            self._bits[head] += size
            if self._bits[head] > MAX_BITS[head]:
                kind = "qubits" if head == "qreg" else "classical bits"
                return f"{register[1]} takes the {kind} past the limit of {MAX_BITS[head]:,}."
        elif _HUGE_INTEGER.search(statement["text"]):
            return "an index or version number is far too large."
        elif head == "if" and (tested := _CONDITIONAL.match(rest)):
            # The parser copies the register's bits for each gate.
            self._gates += self._registers.get(tested["register"], 0) // _BITS_PER_GATE
            return self._count(tested, line)
        elif head in ("gate", "opaque"):
            self._definitions += 1
            if self._definitions > MAX_DEFINITIONS:
                return f"the program defines more than the limit of {MAX_DEFINITIONS:,} gates."
            if declared := re.search(r"(\w++)(\s*+\(\s*+\w)?", rest):
                self._with_angles[name := declared[1]] = bool(declared[2])
                if statement["end"] == "{":
                    self._open_definition, self.expansions[name] = name, 0
        elif self._with_angles.get(head) and "(" not in rest:
            return f"{head} takes angles. Give them in parentheses after its name."
        elif head not in ("", "include", "OPENQASM"):
            return self._apply(head, rest, line)
        if statement["end"] == "}":
            self.end_of_definitions = statement.end()
            self._open_definition = None
        return None

    def _apply(self, gate: str, arguments: str, line: int) -> str | None:
        # A defined gate counts beside its body, since expanding an empty one takes time too.
        size = 1 + self.expansions.get(gate, 0)
        if self._open_definition is not None:
            if sum(map(arguments.count, "+-*/^(")) > MAX_OPERATORS:
                return f"the angles of {gate} pass the limit of {MAX_OPERATORS:,} operators."
            # A long statement is worked through again at each use.
            size += len(arguments) // _CHARACTERS_PER_GATE
            total = self.expansions[self._open_definition] + size
            self.expansions[self._open_definition] = min(total, MAX_GATES)
            return None
        whole = _WHOLE_REGISTER.findall(arguments.rpartition(")")[2])
        width = max((self._registers[name] for name in whole if name in self._registers), default=1)
        self._instruction_ends.append(
            self._instruction_ends[-1] + (1 if gate == "barrier" else width)
        )
        self._lines.append(line)
        self._gates += size * width
        if self._gates > MAX_GATES:
            return f"with {gate} expanded, the program passes the limit of {MAX_GATES:,} gates."
        return None
