"""Cut a 3-regular graph of 20 nodes in two, by QAOA on 20 qubits.

Run with `python -m examples.qaoa_maxcut`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize
from tqdm import tqdm

from adjoint import circuits as qc

SHOTS = 1000


def cubic_graph(nodes, seed=0):
    """A ring, and a random chord at each node."""
    ring, rng = [(node, (node + 1) % nodes) for node in range(nodes)], np.random.default_rng(seed)
    while True:
        edges = np.sort([*ring, *rng.permutation(nodes).reshape(-1, 2)], axis=1)
        if len(np.unique(edges, axis=0)) == len(edges):
            return edges


def all_cuts(nodes, edges):
    """The size of every cut, by brute force, in the order of the basis states."""
    index = np.arange(2**nodes)
    return sum((index >> (nodes - 1 - a) ^ index >> (nodes - 1 - b)) & 1 for a, b in edges)


def train(edges, rounds):
    """The circuit with the largest expected cut, and that cut after each step."""
    cut = qc.PauliSum([-0.5] * len(edges), [f"Z{a} Z{b}" for a, b in edges]) + len(edges) / 2

    @jax.jit
    @jax.value_and_grad
    def loss(angles):
        return -qc.expval(qc.qaoa(edges, *angles.reshape(2, rounds)), cut)

    # As in annealing: the cost is turned up while the mixer is turned down.
    ramp = (np.arange(rounds) + 0.5) / rounds
    start = np.concatenate([0.4 * ramp, -0.4 * (1 - ramp)])
    history = [-float(loss(start)[0])]
    with tqdm(desc="QAOA", unit=" steps") as bar:

        def report(intermediate_result):
            history.append(-intermediate_result.fun)
            bar.set_postfix(expected_cut=f"{history[-1]:.3f}", refresh=False)
            bar.update()

        best = minimize(loss, start, jac=True, method="L-BFGS-B", callback=report, tol=1e-5)
    return qc.qaoa(edges, *best.x.reshape(2, rounds)), history


def plot(history, cuts, drawn, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(history, "o-", label="expected cut")
    left.axhline(cuts.max(), color="gray", linestyle="--", label="largest cut")
    left.set(xlabel="L-BFGS step", ylabel="edges cut", title="Training")
    left.xaxis.get_major_locator().set_params(integer=True)
    bins = np.arange(cuts.max() + 2) - 0.5
    right.hist(cuts, bins, density=True, color="silver", label="random guesses")
    right.hist(drawn, bins, density=True, alpha=0.8, label=f"{len(drawn)} shots of QAOA")
    right.set(xlabel="edges cut", ylabel="share", title="Sampling")
    left.legend(loc="lower right")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out"), nodes=20, rounds=4):
    """Return the expected cut over the largest, or exit with an error if no shot is the largest."""
    edges = cubic_graph(nodes)
    circuit, history = train(edges, rounds)
    sides = np.asarray(qc.sample(circuit, jax.random.key(0), SHOTS))
    drawn = np.sum(sides[:, edges[:, 0]] != sides[:, edges[:, 1]], axis=1)
    cuts = all_cuts(nodes, edges)
    plot(history, cuts, drawn, out / "qaoa_maxcut.png")
    print(f"Expected cut {history[-1]:.2f}; the largest is {cuts.max()} of {len(edges)} edges.")
    print(f"{np.mean(drawn == cuts.max()):.1%} of shots find it. Plot: {out / 'qaoa_maxcut.png'}")
    if drawn.max() < cuts.max():
        sys.exit("No shot found the largest cut.")
    return history[-1] / cuts.max()


if __name__ == "__main__":
    main()
