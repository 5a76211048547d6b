"""A circuit's matrix or state by the reference simulator, which compiles nothing."""

import numpy as np

from .. import reference as ref


def matrix_of(circuit):
    return state_of(circuit, np.eye(2**circuit.num_wires, dtype=complex))


def op_of(gate):
    name, values = gate.name.rpartition("(")[2].rstrip(")"), gate.control_values
    controls, wires = gate.wires[: len(values)], gate.wires[len(values) :]
    angles, option = gate.parameters, None
    if name in ref.ANY_WIDTH and name != "MultiRZ":
        *angles, option = angles
    elif name == "GlobalPhase" and not wires:
        name, angles, option = "QubitUnitary", (), np.exp(-1j * np.array([angles]))
    elif name == "Identity":
        name, option = "QubitUnitary", np.eye(2 ** len(wires))
    return ref.Op(name, wires, angles, option, "Adjoint" in gate.name, controls, values)


def state_of(circuit, initial=None):
    return ref.run(circuit.num_wires, map(op_of, circuit.gates), initial)


def up_to_phase(found, expected):
    """`found`, with the global phase of `expected`."""
    return found * np.exp(1j * np.angle(np.vdot(found, expected)))
