"""Find the ground state of a spin chain on a noisy device, and see what the noise costs.

Each CNOT depolarises its two wires, and each rotation lets its wire decay. Angles that are trained
with the noise in the circuit reach a lower energy than those of the ideal circuit do on the same
device. The gradient in the rates then says which kind of noise is worth reducing.

Run with `python -m examples.noisy_vqe`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

from adjoint import circuits as qc

SPINS, LAYERS = 5, 3
PAIRS = [(a, a + 1) for a in range(SPINS - 1)]
WORDS = [f"Z{a} Z{b}" for a, b in PAIRS] + [f"X{a}" for a in range(SPINS)]
CHAIN = qc.PauliSum(-np.ones(len(WORDS)), WORDS)
RATES = {"decay": 0.02, "depolarising": 0.005}
SCALES = np.linspace(0, 2, 9)
# Jordan and Wigner's transformation solves the open chain at this field.
EXACT = 1 - 1 / np.sin(np.pi / (4 * SPINS + 2))


def energy(angles, rates):
    def noise(gate):
        if gate.name == "CNOT":
            return qc.layer(qc.DepolarizingChannel, rates[1], wires=gate.wires)
        return qc.AmplitudeDamping(rates[0], wires=gate.wires)

    turns = [qc.layer(qc.RY, row, wires=range(SPINS)) for row in angles.reshape(-1, SPINS)]
    gates = [turns[0], [(qc.layer(qc.CNOT, wires=PAIRS), own) for own in turns[1:]]]
    return qc.expval(qc.Circuit(SPINS, gates).with_noise(noise), CHAIN)


energy_and_slopes = jax.jit(jax.value_and_grad(energy, argnums=(0, 1)))


def train(angles, rates):
    def objective(angles):
        value, (slopes, _) = energy_and_slopes(angles, rates)
        return value, slopes

    return minimize(objective, angles, jac=True, method="L-BFGS-B").x


def plot(ideal, retrained, costs, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(SCALES, ideal, "o-", label="trained without noise")
    left.plot(SCALES, retrained, "o-", label="trained with it")
    left.axhline(EXACT, color="gray", linestyle="--", label="exact")
    left.set(xlabel="noise, relative to the device's", ylabel="energy", title="The ground state")
    left.legend()
    right.bar(list(RATES), costs)
    right.set(ylabel="rate times the energy's slope in it", title="What each noise costs")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return the energies of the ideal angles, and of retrained ones, at each scale of noise."""
    rates, rng = np.array(list(RATES.values())), np.random.default_rng(0)
    with jax.enable_x64():
        best = train(rng.normal(size=(LAYERS + 1) * SPINS), 0 * rates)
        ideal = [float(energy_and_slopes(best, scale * rates)[0]) for scale in SCALES]
        found = [energy_and_slopes(train(best, scale * rates), scale * rates) for scale in SCALES]
    retrained, own = [float(value) for value, _ in found], SCALES.tolist().index(1)
    plot(ideal, retrained, rates * np.asarray(found[own][1][1]), path := out / "noisy_vqe.png")
    print(
        f"Exact energy {EXACT:.3f}, and {ideal[0]:.3f} without noise. On the device, those angles "
        f"give {ideal[own]:.3f}, and retrained ones {retrained[own]:.3f}. Plot: {path}"
    )
    if not ideal[0] < EXACT + 0.05:
        sys.exit("The training missed the ground state.")
    return np.array(ideal), np.array(retrained)


if __name__ == "__main__":
    main()
