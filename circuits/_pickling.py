"""What the pickle of a circuit or an observable holds. `adjoint/_pickling.py` has the rules.

A public class that is not listed here is stored as its fields.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from adjoint._pickling import Data, store, store_attributes, store_constant
from adjoint._tracing.closures import hoist

from ._base.arrays import Array, WeaklyTyped
from ._base.pauli_words import Word
from ._dispatch.backend import BackendInfo
from ._gates.channel_table import CHANNELS
from ._gates.circuit import Circuit
from ._gates.gate import Gate, Operation, Operations
from ._gates.parameters import Parameters
from ._gates.table import GATES, GateType
from ._measure.matrix_observables import SparseHamiltonian
from ._measure.observable import Product, Scaled, Sum
from ._measure.pauli_sum import PauliSum, _Words
from ._run.dissipator import Dissipator
from ._run.pulse import Pulse

_ROWS = GATES | CHANNELS


def _dump_type(row: GateType) -> Data:
    if _ROWS.get(row.name) is row:
        return {"name": row.name}
    return {"name": row.name, "wires": row.wires, "angles": row.angles, "matrix": row.matrix}


def _load_type(data: Data) -> GateType:
    """Rows are compared by identity, so one of the table's must come back as itself."""
    if "matrix" in data:
        return GateType(data["name"], data["wires"], data["angles"], matrix=data["matrix"])
    if data["name"] not in _ROWS:
        raise pickle.UnpicklingError(
            f"This version of adjoint has no gate {data['name']}. Upgrade adjoint."
        )
    return _ROWS[data["name"]]


def _dump_pulse(data: Data) -> Data:
    """JAX cannot pickle an operation, so each coefficient must be an input or a constant."""
    varying = data["varying"]
    jaxpr = varying.traced.jaxpr
    if jaxpr.eqns:
        raise pickle.PicklingError(
            "An Evolve gate with a function for a coefficient cannot be pickled: it holds that "
            "function traced. Pickle its args, and build the gate again."
        )
    known = dict(zip(jaxpr.constvars, varying.captured, strict=True))

    def source(atom: Literal | Var) -> tuple[str, Array | int]:
        if isinstance(atom, Literal):
            return "value", np.asarray(atom.val)
        return ("value", known[atom]) if atom in known else ("input", jaxpr.invars.index(atom))

    inputs = [(v.aval.shape, v.aval.dtype.name, v.aval.weak_type) for v in jaxpr.invars]
    outputs = varying.output_structure.unflatten(map(source, jaxpr.outvars))
    return data | {"varying": {"inputs": inputs, "outputs": outputs}}


def _load_pulse(data: Data) -> Data:
    def varying(*inputs: jax.Array) -> list[jax.Array | None]:
        def pick(source: str, value: Array | int) -> jax.Array:
            return inputs[value] if source == "input" else jnp.asarray(value)

        return [None if one is None else pick(*one) for one in data["varying"]["outputs"]]

    like = [jax.ShapeDtypeStruct(s, d, weak_type=weak) for s, d, weak in data["varying"]["inputs"]]
    return data | {"varying": hoist(varying, *like)}


store_constant("adjoint.circuits.GateType", GateType, _dump_type, _load_type)
store_constant(
    "adjoint.circuits.Operations",
    Operations,
    # A row has its conditions only if there are some, so that earlier versions read the others.
    lambda operations: {"rows": [op[: None if op.conditions else -1] for op in operations]},
    lambda data: Operations(Operation(*row) for row in data["rows"]),
)
store_constant(
    "adjoint.circuits.BackendInfo",
    BackendInfo,
    lambda info: info._asdict() | vars(info),
    lambda data: BackendInfo(**data),
)
store(
    "adjoint.circuits.Unfixed",
    WeaklyTyped,
    lambda array: {"values": np.asarray(array)},
    lambda data: data["values"].view(WeaklyTyped),
)
store_attributes("adjoint.circuits.Parameters", Parameters, {"_order": "order"})
store_attributes("adjoint.circuits.Pulse", Pulse, dump=_dump_pulse, load=_load_pulse)
store_attributes(
    "adjoint.circuits.Gate",
    Gate,
    {
        "_operations": "operations",
        "_angles": "angles",
        "_matrices": "matrices",
        "_payloads": "payloads",
    },
)
store_attributes(
    "adjoint.circuits.Circuit", Circuit, {"_num_wires": "num_wires", "_gates": "gates"}
)
store_attributes(
    "adjoint.circuits.PauliSum",
    PauliSum,
    {"_words": "masks"},
    dump=lambda data: data | {"masks": [(word.x, word.z) for word in data["masks"]]},
    load=lambda data: data | {"masks": _Words(Word(x, z) for x, z in data["masks"])},
)
store_attributes("adjoint.circuits.SparseHamiltonian", SparseHamiltonian, {"_mirrors": "mirrors"})
store_attributes("adjoint.circuits.Dissipator", Dissipator)
store_attributes("adjoint.circuits.Sum", Sum)
store_attributes("adjoint.circuits.Product", Product)
store_attributes("adjoint.circuits.Scaled", Scaled)
