"""Gradients by the adjoint method: `adjoint.solvers` for ODEs, `adjoint.circuits` for qubits."""

from . import _old_pickles  # noqa: F401
from ._engine.combinators import Chain
from ._engine.segment import Segment, Wanted
from ._engine.sweep import sweep
from ._parallel import batch_over_devices, jacobian_over_devices
from ._pickling import publish as _publish
from ._pickling import unpickle

__version__ = "0.3.0"
__all__ = [
    "Chain",
    "Segment",
    "Wanted",
    "batch_over_devices",
    "jacobian_over_devices",
    "sweep",
    "unpickle",
]

_publish(globals())
