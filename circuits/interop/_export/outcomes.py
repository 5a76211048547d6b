"""Measurements, resets and conditions as OpenQASM statements.

An outcome keeps its name if that is a plain identifier, or a bit of one such as `c[2]`. Any other
name is replaced, and appears only escaped, in a comment.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._gates.gate import Operation

_MOST_FREE_BITS = 10
_IDENTIFIER = re.compile(r"([a-z][A-Za-z0-9_]{0,63})(?:\[(0|[1-9][0-9]{0,2})\])?")
# The keywords, constants, functions and standard gates of both versions, and our own register.
_RESERVED = frozenset(
    """
    abs acos angle arccos arcsin arctan array asin atan barrier bit bool box break c3sqrtx c3x c4x
    cal case ccx ceiling ch complex const continue cos cp cphase creg crx cry crz csx cswap ctrl cu
    cu1 cu3 cx cy cz def default defcal defcalgrammar delay dim dt duration durationof else end
    euler exp extern false float floor for gate gphase h id if im imag in include input int inv let
    ln log measure mod ms mutable negctrl nop ns opaque output p phase pi popcount pow pragma q qreg
    qubit rc3x rccx readonly real reset return rotl rotr rx rxx ry rz rzz s sdg sin sizeof sqrt
    stretch swap switch sx sxdg t tan tau tdg true u u0 u1 u2 u3 uint us void while x y z
    """.split()  # noqa: SIM905
)


class _Bit(NamedTuple):
    register: str
    place: int | None
    """`None` for a bit that is declared alone."""

    def __str__(self) -> str:
        return self.register if self.place is None else f"{self.register}[{self.place}]"


def _tested_together(operations: Sequence[Operation], names: list[str]) -> list[list[str]]:
    """Version 2 can test only one whole register."""
    groups = {name: [name] for name in names}
    for conditions in dict.fromkeys(op.conditions for op in operations):
        merged = list(dict.fromkeys(one for name, _ in conditions for one in groups[name]))
        groups |= dict.fromkeys(merged, merged)
    return list({id(group): group for group in groups.values()}.values())


class ClassicalBits:
    """A bit for each outcome of some operations. No register has a name that is `taken`."""

    def __init__(self, operations: Sequence[Operation], version: int, taken: set[str]) -> None:
        names = list(dict.fromkeys(op.outcome for op in operations if op.outcome is not None))
        self._version, self._bits = version, dict[str, _Bit]()
        matches = {name: found for name in names if (found := _IDENTIFIER.fullmatch(name))}
        used = taken | {found[1] for found in matches.values()}
        fresh = (name for k in itertools.count() if (name := f"outcome_{k}") not in used)
        for group in _tested_together(operations, names) if version == 2 else ([n] for n in names):
            found = matches.get(group[0]) if len(group) == 1 else None
            is_alone = bool(found and found[2] is None)
            # A name cannot be both a bit and a register.
            is_indexed = bool(found and version == 3 and found[1] not in names)
            if found and found[1] not in _RESERVED | taken and (is_alone or is_indexed):
                index = int(found[2]) if found[2] else 0 if version == 2 else None
                self._bits[group[0]] = _Bit(found[1], index)
            else:
                register = next(fresh)
                for index, name in enumerate(group):
                    self._bits[name] = _Bit(register, index if version == 2 else None)

    def declarations(self) -> list[str]:
        sizes: dict[str, int] = {}
        for register, index in self._bits.values():
            sizes[register] = max(sizes.get(register, 0), 0 if index is None else index + 1)
        form = "creg {0}[{1}];" if self._version == 2 else "bit[{1}] {0};"
        lines = [form.format(*pair) if pair[1] else f"bit {pair[0]};" for pair in sizes.items()]
        renamed = (
            pair for pair in self._bits.items() if pair[0] not in (pair[1].register, str(pair[1]))
        )
        return lines + [f"// {bit} is the outcome {name!a}" for name, bit in renamed]

    def collapse(self, op: Operation) -> str:
        qubit = f"q[{op.wires[0]}]"
        if op.outcome is None:
            return f"reset {qubit};"
        bit = self._bits[op.outcome]
        return f"measure {qubit} -> {bit};" if self._version == 2 else f"{bit} = measure {qubit};"

    def conditional(self, op: Operation, place: str, statements: list[str]) -> list[str]:
        """The statements of one operation, under its conditions."""
        if not op.conditions:
            return statements
        tested = {self._bits[name]: value for name, value in op.conditions}
        if self._version == 3:
            # Nested, since not every reader has the operator &&.
            opening = "".join(f"if ({'!' * (not value)}{bit}) {{ " for bit, value in tested.items())
            return [opening + " ".join(statements) + " }" * len(tested)]
        register = next(iter(tested)).register
        bits = [bit for bit in self._bits.values() if bit.register == register]
        if len(bits) - len(tested) > _MOST_FREE_BITS:
            raise ValueError(
                f"{place}: version 2 would need a test for each value of {len(bits) - len(tested)} "
                "other outcomes. Use version=3."
            )
        choices = (
            [value << (bit.place or 0) for value in ([tested[bit]] if bit in tested else (0, 1))]
            for bit in bits
        )
        numbers = map(sum, itertools.product(*choices))
        return [f"if ({register} == {number}) {line}" for number in numbers for line in statements]
