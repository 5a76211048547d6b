"""Learn how fast two coupled qubits decay and dephase, from a noisy time series.

The measurements are simulated, with the noise of 4,000 shots at each of 40 times. The model is
Lindblad's equation, and one sweep gives the gradient of the misfit in its four rates.

Run with `python -m examples.decay_rates`.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

from adjoint import circuits as qc

TIMES, SHOTS = np.linspace(0.25, 10, 40), 4000
HAMILTONIAN = qc.PauliSum([1.0, 0.6, 0.15, 0.15], ["Z0", "Z1", "X0 X1", "Y0 Y1"])
START = qc.Circuit(2, [qc.RY(2.2, wires=0), qc.RY(1.8, wires=1)])
OBSERVED = ["X0", "X1", "Z0", "Z1"]
JUMPS = {"decay": np.array([[0, 1], [0, 0]]), "dephasing": np.diag([1, -1])}
CHANNELS = [(kind, wire) for kind in JUMPS for wire in (0, 1)]
TRUE = np.array([0.12, 0.25, 0.08, 0.03])


def series(rates, **options):
    """Each observed word at each time."""
    jumps = [(rate, JUMPS[kind], wire) for rate, (kind, wire) in zip(rates, CHANNELS, strict=True)]

    def step(duration):
        return qc.Circuit(2, qc.Evolve(HAMILTONIAN, 0.0, duration, dissipators=jumps))

    shots = SHOTS if options else None
    words = [qc.Expval(qc.PauliSum([1.0], [word]), shots=shots) for word in OBSERVED]
    durations = np.diff(TIMES, prepend=0)
    found = qc.trajectory(step, durations, words, initial_state=qc.state(START), **options)
    return jnp.stack(found, axis=1)


def fit(measured):
    """The rates, and the series that they give."""

    def misfit(rates):
        fitted = series(rates)
        return jnp.sum((fitted - measured) ** 2), fitted

    with_gradient = jax.jit(jax.value_and_grad(misfit, has_aux=True))

    def objective(rates):
        (value, _), slopes = with_gradient(rates)
        return value, slopes

    # The search starts with no noise at all, where the gradient is as exact as anywhere.
    bounds = [(0, None)] * len(CHANNELS)
    rates = minimize(objective, np.zeros(len(CHANNELS)), jac=True, bounds=bounds).x
    return rates, with_gradient(rates)[0][1]


def plot(measured, fitted, learned, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for column, word in enumerate(OBSERVED):
        left.plot(TIMES, measured[:, column], ".", color=f"C{column}")
        left.plot(TIMES, fitted[:, column], color=f"C{column}", label=f"<{word}>")
    left.set(xlabel="time", title="Measured, and fitted")
    left.legend(ncols=2)
    names = [f"{kind} {wire}" for kind, wire in CHANNELS]
    right.bar(names, TRUE, color="lightgray", label="true")
    right.plot(names, learned, "o", label="learned")
    right.set(ylabel="rate", title="The dissipators")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return the largest error in a rate, or exit with an error if it is above the noise."""
    with jax.enable_x64():
        measured = series(TRUE, key=jax.random.key(0))
        learned, fitted = fit(measured)
        plot(measured, fitted, learned, path := out / "decay_rates.png")
    error = np.abs(learned - TRUE).max()
    print(f"The largest error in {len(TRUE)} rates is {error:.4f}. Plot: {path}")
    if not error < 0.01:
        sys.exit("The fit missed the rates.")
    return error


if __name__ == "__main__":
    main()
