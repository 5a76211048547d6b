"""Natural gradient against plain descent, for the ground state of an Ising ring.

Each layer's gates share one angle, so the circuit's metric is taken to those shared parameters.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from adjoint import circuits as qc

QUBITS, STEPS = 10, 120
RING = [(wire, (wire + 1) % QUBITS) for wire in range(QUBITS)]
ISING = qc.PauliSum(
    -np.ones(2 * QUBITS), [f"Z{a} Z{b}" for a, b in RING] + [f"X{wire}" for wire in range(QUBITS)]
)
# P. Pfeuty, Ann. Phys. 57 (1970).
EXACT = -2 / np.sin(np.pi / (2 * QUBITS))


def ansatz(parameters):
    return qc.qaoa(RING, *parameters.reshape(2, -1))


def metric(parameters):
    return qc.geometric_tensor(ansatz, parameters).real


def descend(natural, rate):
    """The energy before each step."""

    def step(parameters, _):
        energy, gradient = jax.value_and_grad(lambda p: qc.expval(ansatz(p), ISING))(parameters)
        if natural:
            damping = 1e-2 * jnp.eye(len(parameters))
            gradient = jnp.linalg.solve(metric(parameters) + damping, gradient)
        return parameters - rate * gradient, energy

    start = np.random.default_rng(0).uniform(0.05, 0.25, QUBITS)
    return np.asarray(jax.lax.scan(step, start, length=STEPS)[1])


def plot(runs, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, energies in runs.items():
        axes.semilogy(np.maximum(energies - EXACT, 1e-12), label=label)
    axes.set(xlabel="step", ylabel="energy above the exact ground state")
    axes.set_title(f"The critical Ising ring of {QUBITS} spins")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return natural gradient's energy, or exit with an error if it misses the exact one."""
    with jax.enable_x64():
        runs = {"natural gradient": descend(True, 0.04), "gradient descent": descend(False, 0.003)}
    plot(runs, path := out / "natural_gradient.png")
    for label, energies in runs.items():
        print(f"{label}: {energies[-1] - EXACT:.1e} above the exact energy after {STEPS} steps")
    print(f"Plot: {path}")
    if not abs((energy := runs["natural gradient"][-1]) - EXACT) < 1e-3:
        sys.exit(f"Natural gradient missed {EXACT:.6f} by more than 0.001.")
    return energy


if __name__ == "__main__":
    main()
