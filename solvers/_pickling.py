"""What the pickle of a solution holds. `adjoint/_pickling.py` has the rules.

A public class that is not listed here is stored as its fields.
"""

import jax
import numpy as np

from adjoint._pickling import Data, store_attributes, store_constant

from ._dense import Dense
from ._forward.tape import Step, StepBuffer
from ._methods import tableaux
from ._methods.diffrax import Diffrax
from ._methods.explicit import Explicit
from ._methods.rosenbrock import Rosenbrock
from ._problem.clock import Window
from ._problem.flattening import Flattening
from ._problem.options import BackwardProbe, count_failures
from ._solution import Solution, Stats

_METHODS = {
    name.lower(): Explicit(tableau)
    for name, tableau in vars(tableaux).items()
    if isinstance(tableau, tableaux.Tableau)
} | {"stiff": Rosenbrock()}


def _dump_layout(flattening: Flattening) -> Data:
    """The tree is stored as a state with a zero for each array."""
    leaves = [0 if constant is None else constant for constant in flattening.constants]
    return {
        "template": flattening.structure.unflatten(leaves),
        "shapes": flattening.shapes,
        "dtypes": [dtype.name for dtype in flattening.dtypes],
    }


def _load_layout(data: Data) -> Flattening:
    leaves, structure = jax.tree.flatten(data["template"])
    constants = tuple(None if type(leaf) is int else leaf for leaf in leaves)
    return Flattening(structure, constants, data["shapes"], tuple(map(np.dtype, data["dtypes"])))


def _dump_dense(data: Data) -> Data:
    """Our own methods are stored by name, and diffrax's as the solver that the user gave."""
    steps, window, method = data["steps"], data["window"], data["method"]
    method = Rosenbrock() if isinstance(method, Rosenbrock) else method
    names = (name for name, known in _METHODS.items() if known == method)
    return data | {
        "steps": (steps.rows.start, steps.rows.end, steps.rows.curve, steps.total),
        "window": (window.origin, window.sign, window.low, window.high),
        "method": method.solver if isinstance(method, Diffrax) else next(names),
    }


def _load_dense(data: Data) -> Data:
    (*rows, total), method = data["steps"], data["method"]
    return data | {
        "steps": StepBuffer(Step(*rows), total),
        "window": Window(*data["window"]),
        "method": _METHODS[method] if isinstance(method, str) else Diffrax(method),
    }


def _load_probe(data: Data) -> Data:
    """One from version 0.1.0 has a status in place of the counts, and no amplification."""
    if "status" not in data:
        return data
    status = data.pop("status")
    failures = count_failures(status).astype(status.dtype)
    return data | {"failures": failures, "amplification": 0 * status}


store_attributes(
    "adjoint.solvers.BackwardProbe", BackwardProbe, {"_failures": "failures"}, load=_load_probe
)
store_constant("adjoint.solvers.Layout", Flattening, _dump_layout, _load_layout)
store_attributes("adjoint.solvers.Dense", Dense, dump=_dump_dense, load=_load_dense)
store_attributes("adjoint.solvers.Stats", Stats)
store_attributes("adjoint.solvers.Solution", Solution, {"_dense": "dense", "_layout": "layout"})
