"""The variational eigensolver that the two molecule examples share."""

import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize
from tqdm import tqdm

from adjoint import circuits as qc

HAMILTONIANS = Path(__file__).parent / "data" / "hamiltonians"
CHEMICAL_ACCURACY = 1.6e-3


class Molecule(NamedTuple):
    name: str
    electrons: int
    exact_energy: float
    target_error: float


def descend(molecule):
    """The energy at the Hartree-Fock state, and then after each step of L-BFGS."""
    hamiltonian = qc.read_hamiltonian(HAMILTONIANS / f"{molecule.name}.txt")
    ansatz = qc.singles_doubles(molecule.electrons, len(hamiltonian.wires))
    print(
        f"{molecule.name}: {ansatz.num_wires} qubits, {len(hamiltonian)} Pauli terms, "
        f"{len(ansatz.angles)} angles"
    )

    @jax.jit
    @jax.value_and_grad
    def energy(angles):
        return qc.expval(ansatz.with_angles(angles), hamiltonian)

    start = np.zeros(len(ansatz.angles))
    with tqdm(desc=f"{molecule.name} ground state", unit=" steps") as bar:
        energies = [float(energy(start)[0])]

        def report(intermediate_result):
            energies.append(float(intermediate_result.fun))
            bar.set_postfix(energy=f"{energies[-1]:.6f}", refresh=False)
            bar.update()

        minimize(energy, start, jac=True, method="L-BFGS-B", callback=report, tol=1e-11)
    return np.array(energies)


def plot(molecule, energies, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(energies - molecule.exact_energy, "o-", markersize=4, label="VQE")
    axes.axhline(CHEMICAL_ACCURACY, color="gray", linestyle="--", label="chemical accuracy")
    axes.set(xlabel="L-BFGS step", ylabel="energy above the exact ground state (Ha)")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_title(f"{molecule.name} in STO-3G, by single and double excitations")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def find_ground_state(molecule, out):
    """Return the energy, or exit with an error if it misses the molecule's target."""
    with jax.enable_x64():
        energies = descend(molecule)
    path = out / f"vqe_{molecule.name.lower()}.png"
    plot(molecule, energies, path)
    error = energies[-1] - molecule.exact_energy
    print("Back end: {} ({})".format(*qc.backend_info()))
    print(f"Energy {energies[-1]:.6f} Ha, {error:.1e} above the exact one. Plot: {path}")
    if not abs(error) < molecule.target_error:
        sys.exit(f"VQE missed {molecule.exact_energy} Ha by more than {molecule.target_error}.")
    return energies[-1]
