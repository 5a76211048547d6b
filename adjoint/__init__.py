"""Gradients by the adjoint method: `adjoint.solvers` for ODEs, `adjoint.circuits` for qubits."""

from ._devices import batch_over_devices, jacobian_over_devices
from ._segment import Segment, Wanted
from ._sweep import sweep

__all__ = ["Segment", "Wanted", "batch_over_devices", "jacobian_over_devices", "sweep"]
