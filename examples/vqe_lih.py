"""Find the ground state of lithium hydride, on 12 qubits, by the variational eigensolver.

Run with `python -m examples.vqe_lih`. The solver is in `vqe.py`.
"""

from pathlib import Path

from .vqe import Molecule, find_ground_state

LIH = Molecule("LiH", electrons=4, exact_energy=-7.880982315, target_error=1e-4)


def main(out=Path("out")):
    return find_ground_state(LIH, out)


if __name__ == "__main__":
    main()
