"""Find the ground state of water, on 14 qubits, to chemical accuracy.

Run with `python -m examples.vqe_h2o`. The solver is in `vqe.py`.
"""

from pathlib import Path

from .vqe import CHEMICAL_ACCURACY, Molecule, find_ground_state

WATER = Molecule("H2O", electrons=10, exact_energy=-75.012980183, target_error=CHEMICAL_ACCURACY)


def main(out=Path("out")):
    return find_ground_state(WATER, out)


if __name__ == "__main__":
    main()
