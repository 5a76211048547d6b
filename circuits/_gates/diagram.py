"""A circuit as a text diagram."""

import itertools

import numpy as np

from .._base.arrays import is_traced
from .gate import Gate, Operation
from .parameters import Parameters

_LINE_WIDTH = 100
_MAX_GATES = 500


def _labels(op: Operation, angles: list[str]) -> dict[int, str]:
    """What to write on each wire that the gate touches."""
    row, wires, controls = op.type, op.wires, dict(op.controls)
    per_wire = op.option if isinstance(op.option, str | tuple) and op.outcome is None else ()
    if row.targets:
        own, wires = wires[: -row.targets], wires[-row.targets :]
        controls |= dict(zip(own, map(int, per_wire or [1] * len(own)), strict=True))
    if row.note:
        angles = [*angles, row.note.format(op.option)]
    text = (row.symbol or row.name) + "†" * op.inverted
    if op.outcome is not None:
        angles = [_shown(op.outcome) + ("" if op.postselect is None else f"={op.postselect}")]
    text += f"({', '.join(angles)})" if angles else ""
    if op.conditions:
        text += f"[if {', '.join(f'{_shown(name)}={value}' for name, value in op.conditions)}]"
    dots = {wire: "●" if value else "○" for wire, value in controls.items()}
    if not wires:
        host = max(dots, default=0)
        return dots | {host: dots.get(host, "") + text}
    if row.label:
        options = per_wire or "?" * len(wires)
        labels = (row.label.format(text=text, option=option) for option in options)
        return dict(zip(wires, labels, strict=False)) | dots
    in_order = list(wires) == sorted(wires)
    return {wire: text if in_order else f"{text}:{i}" for i, wire in enumerate(wires)} | dots


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _texts(numbers: Parameters, style: str) -> list[str]:
    texts = [
        "?" if is_traced(piece) else f"{value.real:{style}}"
        for piece in numbers.pieces
        for value in np.ravel(np.zeros(np.shape(piece)) if is_traced(piece) else piece)
    ]
    return [texts[position] for position in numbers.order]


def draw(qubits: int, gates: Gate) -> str:
    """One line for each wire. A gate's wires are numbered where they are not in order."""
    angles, operations = iter(_texts(gates._angles, ".2f")), gates._operations[:_MAX_GATES]
    rates = iter(_texts(gates._matrices, ".2g") if any(op.type.rates for op in operations) else ())
    columns: list[dict[int, str]] = []
    depth = [0] * qubits
    for op in operations:
        own = list(itertools.islice(rates, op.matrix_size))[: len(op.type.rates)]
        labels = _labels(op, [*itertools.islice(angles, len(op.type.angles)), *own])
        span = range(min(labels), max(labels) + 1)
        column = max(depth[wire] for wire in span)
        if column == len(columns):
            columns.append({})
        for wire in span:
            joint = "╭" if wire == span[0] else "╰" if wire == span[-1] else "├"
            joint = "─" if len(span) == 1 else joint if wire in labels else "│"
            columns[column][wire] = joint + labels.get(wire, "")
            depth[wire] = column + 1

    margins = [f"{wire:>{len(str(qubits - 1))}}: " for wire in range(qubits)]
    rows = [list(margins)]
    for cells in columns:
        width = max(map(len, cells.values())) + 1
        if rows[-1] != margins and len(rows[-1][0]) + width > _LINE_WIDTH:
            rows.append(list(margins))
        rows[-1] = [
            line + cells.get(wire, "").ljust(width, "─") for wire, line in enumerate(rows[-1])
        ]
    text = "\n\n".join("\n".join(line + "─" for line in row) for row in rows)
    hidden = len(gates._operations) - _MAX_GATES
    return text + (f"\n... and {hidden} more gates" if hidden > 0 else "")
