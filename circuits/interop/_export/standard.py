"""The few gates that every format has, under OpenQASM's names."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Controls: TypeAlias = tuple[tuple[int, int], ...]

_INVERSES = {"s": "sdg", "t": "tdg", "sx": "sxdg", "sdg": "s", "tdg": "t", "sxdg": "sx"}


class Standard(NamedTuple):
    """One of `id x y z h s sdg t tdg sx sxdg rx ry rz p u3 swap gphase`, under any controls."""

    name: str
    wires: tuple[int, ...] = ()
    angles: tuple[float, ...] = ()
    controls: Controls = ()

    def inverse(self) -> "Standard":
        order = (0, 2, 1) if self.name == "u3" else range(len(self.angles))
        angles = tuple(-self.angles[index] for index in order)
        return self._replace(name=_INVERSES.get(self.name, self.name), angles=angles)

    def when(self, controls: Controls) -> "Standard":
        return self._replace(controls=controls + self.controls)


def on(wire: int, name: str, *angles: float) -> Standard:
    return Standard(name, (wire,), angles)


def cx(control: int, target: int) -> Standard:
    return Standard("x", (target,), (), ((control, 1),))


def phase(angle: float) -> list[Standard]:
    """`exp(i angle)`."""
    return [Standard("gphase", (), (float(angle),))] if angle else []


def inverse(gates: Sequence[Standard]) -> list[Standard]:
    return [gate.inverse() for gate in reversed(gates)]


def framed(frame: Sequence[Standard], core: Sequence[Standard]) -> list[Standard]:
    return [*frame, *core, *inverse(frame)]


def controlled(gates: Sequence[Standard], controls: Controls) -> list[Standard]:
    """Gates at the start that those at the end undo need no controls."""
    if not controls:
        return list(gates)
    depth = 0
    while depth < len(gates) // 2 and gates[depth].inverse() == gates[-1 - depth]:
        depth += 1
    core = [part for gate in gates[depth : len(gates) - depth] for part in _under(gate, controls)]
    return framed(gates[:depth], core)


def _under(gate: Standard, controls: Controls) -> list[Standard]:
    gate = gate.when(controls)
    if gate.name == "id":
        return [gate._replace(controls=())]
    if gate.name == "gphase":
        # A controlled phase is a gate on its last control, which every format can read.
        wire, value = gate.controls[-1]
        shift = Standard("p", (wire,), gate.angles, gate.controls[:-1])
        return framed([] if value else [on(wire, "x")], [shift])
    if gate.name == "u3" and [value for _, value in gate.controls] != [1]:
        # Readers disagree on the phase of u3, which only `cu` pins down.
        return as_rotations(gate)
    return [gate]


def as_rotations(u3: Standard) -> list[Standard]:
    """A `u3` as three gates whose phases are the same to every reader."""
    theta, phi, delta = u3.angles
    turns = ("p", delta), ("ry", theta), ("p", phi)
    return [u3._replace(name=name, angles=(angle,)) for name, angle in turns]
