"""Opens the pickles of version 0.1.0, which refer to private modules and classes by name.

Those modules no longer exist. When Python fails to import one, the finder below supplies a
stand-in. There each old name leads to today's public object, to today's class, or to an empty
record. `pickle` then gives each object its old attributes. They are converted to format 1, and
passed to the same loaders as any later pickle. So a private class can be renamed freely.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import equinox as eqx
import jax

from ._pickling import Convert, Data, attributes, fill, kind_named, unpickle

_MODULES = {
    "adjoint": "closure devices program segment sweep",
    "adjoint.solvers": "clock diffrax dopri5 layout odeint options solution solve status tape",
    "adjoint.circuits": "ansatz backend calls circuit constructors evolve gate gate_table layers "
    "matrix_observables measurements observable pauli_sum pool words",
    "adjoint.circuits.interop": "device hamiltonian qasm",
}


class _Record:
    """An object of a class that is gone. It holds that object's attributes."""


class _Row(tuple[Any, ...]):
    """A named tuple of a class that is gone."""

    def __new__(cls, *entries: Any) -> "_Row":
        return super().__new__(cls, entries)


class _Tuple(tuple[Any, ...]):
    """A subclass of tuple that is gone."""


def _load(kind: str, **data: Any) -> Any:
    return unpickle(kind, 1, data)


def _unprefixed(old: Data) -> Data:
    """Format 1 has the old names, less their underscores."""
    private = "num_wires gates operations angles matrices payloads order mirrors dense layout"
    names = {f"_{name}": name for name in private.split()}
    return {names.get(name, name): value for name, value in old.items()}


def _pauli_sum(old: Data) -> Data:
    return {"masks": [tuple(word) for word in old.pop("_words")], **old}


def _pulse(old: Data) -> Data:
    """Only a jaxpr with no operations could be pickled, and JAX has rebuilt that."""
    varying = old["varying"]
    jaxpr = varying.program.jaxpr
    sources: dict[int, tuple[str, Any]] = {id(v): ("input", i) for i, v in enumerate(jaxpr.invars)}
    sources |= {id(v): ("value", x) for v, x in zip(jaxpr.constvars, varying.captured, strict=True)}
    outputs = [sources.get(id(atom)) or ("value", atom.val) for atom in jaxpr.outvars]
    inputs = [(v.aval.shape, v.aval.dtype.name, v.aval.weak_type) for v in jaxpr.invars]
    return old | {
        "varying": {"inputs": inputs, "outputs": varying.output_structure.unflatten(outputs)}
    }


def _mended(structure: Any) -> Any:
    """A tree's structure, with the static fields of its Equinox modules made fit for use.

    Equinox marks an absent field with one object, and `pickle` has made a second one of it.
    """
    if structure.node_data() is None:
        return structure
    cls, static = structure.node_data()
    if issubclass(cls, eqx.Module):
        absent = _static_fields(eqx.nn.Identity())[0]
        static = tuple(absent if type(field) is type(absent) else field for field in static)
        if isinstance(static[-1], _Tuple):
            pauli_sum = _load("adjoint.circuits.PauliSum", coefficients=0, masks=static[-1])
            static = _static_fields(pauli_sum)
    children = [_mended(child) for child in structure.children()]
    registry = jax.tree_util.default_registry
    return structure.from_node_data_and_children(registry, (cls, static), children)


def _static_fields(module: eqx.Module) -> tuple[Any, ...]:
    structure: Any = jax.tree.structure(module)
    return structure.node_data()[1]


def _layout(old: Data) -> Data:
    leaves = [0 if constant is None else constant for constant in old["constants"]]
    return {
        "template": _mended(old["structure"]).unflatten(leaves),
        "shapes": old["shapes"],
        "dtypes": [dtype.name for dtype in old["dtypes"]],
    }


def _dense(old: Data) -> Data:
    rows, total = old["steps"]
    method = getattr(old["method"], "solver", "dopri5")
    return old | {"steps": (*rows, total), "window": tuple(old["window"]), "method": method}


def torch_module(old: Data) -> Data:
    structure = _mended(old.pop("_structure"))
    template = structure.unflatten([0] * structure.num_leaves)
    own = {name: old.pop(f"_{name}") for name in ("fn", "names", "constants")}
    return old | {"adjoint.torch.Module": (1, own | {"template": template})}


def _upgrading(kind: str, upgrade: Convert = _unprefixed) -> type:
    """Today's class, taught to take old attributes. Later pickles never call `__setstate__`."""

    def set_state(self: object, state: Any) -> None:
        parts = state if isinstance(state, tuple) else (state,)  # a `__dict__`, then slots
        old = {name: value for part in parts for name, value in (part or {}).items()}
        fill(self, attributes(unpickle(kind, 1, upgrade(old), type(self))))

    cls: Any = kind_named(kind).cls
    cls.__setstate__ = set_state
    return cls


@functools.cache
def _solvers() -> Data:
    same = "Solution Stats SolverState Options BackwardProbe Jumps Event"
    return {
        **{name: _upgrading(f"adjoint.solvers.{name}") for name in same.split()},
        "_Dense": _upgrading("adjoint.solvers.Dense", _dense),
        "Layout": _upgrading("adjoint.solvers.Layout", _layout),
        **dict.fromkeys(["Dopri5", "Diffrax"], _Record),
        **dict.fromkeys(["Step", "Steps", "Window"], _Row),
    }


@functools.cache
def _circuits() -> Data:
    same = (
        "Circuit Gate GateType Hermitian Projector SparseHamiltonian Sum Product Scaled "
        "Expval Var Probs Counts Sample State Overlap"
    )
    return {
        **{name: _upgrading(f"adjoint.circuits.{name}") for name in same.split()},
        "Pool": _upgrading("adjoint.circuits.Parameters"),
        "Pulse": _upgrading("adjoint.circuits.Pulse", _pulse),
        "PauliSum": _upgrading("adjoint.circuits.PauliSum", _pauli_sum),
        "Unfixed": kind_named("adjoint.circuits.Unfixed").cls,
        "BackendInfo": kind_named("adjoint.circuits.BackendInfo").cls,
        "Operations": lambda rows: _load("adjoint.circuits.Operations", rows=rows),
        "_row_named": lambda name: _load("adjoint.circuits.GateType", name=name),
        "Operation": _Row,
        "Word": _Row,
        "_Words": _Tuple,
    }


def _old_names(module: str) -> Data:
    if module == "adjoint.circuits.interop._device":
        return vars(importlib.import_module("adjoint.circuits.interop._pennylane.device"))
    package = module.rpartition(".")[0].removesuffix(".interop")
    public = importlib.import_module(package)
    private = {"adjoint.solvers": _solvers, "adjoint.circuits": _circuits}.get(package, dict)()
    exports = {name: getattr(public, name) for name in public.__all__}
    return exports | private | dict.fromkeys(["Hoisted", "Program"], _Record)


def restore_solution_names() -> None:
    """The module of `Solution` is still there, so the finder is never asked for it."""
    names = vars(importlib.import_module("adjoint.solvers._solution"))
    for name in "Solution", "Stats", "_Dense":
        names.setdefault(name, _solvers()[name])


class _Finder:
    """Finds and loads the modules in `_MODULES` that no longer exist."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.rpartition("._")
        loader: Any = self
        return ModuleSpec(name, loader) if module in _MODULES.get(package, "").split() else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = _old_names(module.__name__)
        vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


sys.meta_path.append(_Finder())
