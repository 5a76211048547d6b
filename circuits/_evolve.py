"""`Evolve`: a gate that the ODE solver carries out, inside the circuit's own reverse sweep."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._closure import hoist
from .._segment import Segment
from .._trees import PyTree
from ._checks import Fault, check_angles
from ._gate import Gate, Operation
from ._gate_table import GATES
from ._observable import Observable
from ._pauli_sum import PauliSum
from ._register import Register


class Pulse(eqx.Module):
    """The numbers of an `Evolve` gate."""

    def faults(self) -> list[Fault]:
        return []
