"""Standard gates under any controls, as the gates of OpenQASM 2's original `qelib1.inc`.

No spare wire is used. A rotation under `n` controls takes O(n^2) gates, and any other O(n^3).
"""

import math

from .standard import Standard, as_rotations, controlled, cx, framed, inverse, on

_PHASES = {"z": 1, "s": 0.5, "sdg": -0.5, "t": 0.25, "tdg": -0.25}
_MOST_CONTROLS = {"x": 2, "y": 1, "z": 1, "h": 1, "rz": 1, "p": 1}
_MOST_CONTROLS |= dict.fromkeys(["id", "s", "sdg", "t", "tdg", "rx", "ry", "u3"], 0)


def in_qelib(gate: Standard) -> list[Standard]:
    """The same up to a global phase, which the format cannot hold."""
    found, stack = [], [gate]
    while stack:
        gate = stack.pop()
        if zeros := [on(wire, "x") for wire, value in gate.controls if not value]:
            ones = tuple((wire, 1) for wire, _ in gate.controls)
            stack += framed(zeros, [gate._replace(controls=ones)])[::-1]
        elif len(gate.controls) <= _MOST_CONTROLS.get(gate.name, -1):
            found.append(gate)
        elif gate.name != "gphase":
            stack += _simpler(gate)[::-1]
    return found


def _simpler(gate: Standard) -> list[Standard]:
    name, wire, controls = gate.name, gate.wires[0], gate.controls
    if name == "swap":
        return controlled(framed([cx(*gate.wires[::-1])], [cx(*gate.wires)]), controls)
    if name == "u3":
        # The original `cu3` lacks a phase on its control that Qiskit's has, so it is never written.
        return as_rotations(gate)
    if name == "rz":
        return _split_rotation(gate)
    if name == "p":
        rest = on(controls[-1][0], "p", gate.angles[0] / 2).when(controls[:-1])
        return [gate._replace(name="rz"), rest]
    if name in _PHASES:
        return [on(wire, "p", math.pi * _PHASES[name]).when(controls)]
    # Every other is one about Z, in another basis.
    frame, about_z = {
        "x": (on(wire, "h"), "z"),
        "sx": (on(wire, "h"), "s"),
        "sxdg": (on(wire, "h"), "sdg"),
        "rx": (on(wire, "h"), "rz"),
        "y": (on(wire, "rx", math.pi / 2), "z"),
        "ry": (on(wire, "rx", math.pi / 2), "rz"),
        "h": (on(wire, "ry", -math.pi / 4), "z"),
    }[name]
    return framed([frame], [gate._replace(name=about_z)])


def _split_rotation(gate: Standard) -> list[Standard]:
    """Four quarter turns, which add up only if both halves of the controls flip the wire."""
    wire, middle = gate.wires[0], len(gate.controls) // 2
    # RX(pi) is cheaper than X, and its phase cancels against that of its inverse.
    first, second = (
        (on(wire, "x") if len(half) <= 2 else on(wire, "rx", math.pi)).when(half)
        for half in (gate.controls[:middle], gate.controls[middle:])
    )
    quarter = on(wire, "rz", gate.angles[0] / 4)
    there = [quarter, first, quarter.inverse(), second]
    return [*there, quarter, *inverse([second, quarter, first])]
