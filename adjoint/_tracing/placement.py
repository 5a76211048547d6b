"""Finds the devices that arrays are committed to, also under `jax.grad` and `jax.vmap`."""

from collections.abc import Callable, Iterable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._trees import PyTree


def committed_devices(arrays: Iterable[object]) -> set[jax.Device]:
    """With none, `jit` would run on the default device. Inside `jit`, traced arrays show none."""
    found: set[jax.Device] = set()
    traced = []
    for array in arrays:
        if isinstance(array, jax.core.Tracer):
            traced.append(array)
        elif isinstance(array, jax.Array) and array.committed:
            found |= array.sharding.device_set
    if traced:
        _locate_p.bind(*traced, report=found.update)
    return found


def default_device() -> jax.Device:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _locate(*arrays: jax.Array, report: Callable[[set[jax.Device]], None]) -> list[jax.Array]:
    report(committed_devices(arrays))
    return []


def _unwrap(arrays: Sequence[jax.Array], _: PyTree, *, report: object) -> PyTree:
    return _locate_p.bind(*arrays, report=report), []


# A tracer does not say where its value is, but each transformation hands a primitive that value.
_locate_p = Primitive("adjoint_locate")
_locate_p.multiple_results = True
_locate_p.def_impl(_locate)
_locate_p.def_abstract_eval(lambda *_, report: [])
mlir.register_lowering(_locate_p, lambda *_, report: [])
ad.primitive_jvps[_locate_p] = _unwrap
batching.fancy_primitive_batchers[_locate_p] = lambda _, *given, report: _unwrap(
    *given, report=report
)
