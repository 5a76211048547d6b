"""Gradients by the adjoint method: `adjoint.solvers` for ODEs, `adjoint.circuits` for qubits."""

from ._segment import Segment, Wanted
from ._sweep import sweep

__all__ = ["Segment", "Wanted", "sweep"]
