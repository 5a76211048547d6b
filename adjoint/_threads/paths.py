"""Records whether each program got a generated kernel, and if not, why not."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._gpu.check import Trial
from .._trees import PyTree


class Job(NamedTuple):
    name: str
    insisted: bool
    """If so, it is an error not to get a kernel."""
    trial: Trial
    """Compares such kernels with XLA, before they are first used on a card."""
    alone: Callable[..., PyTree]
    """`alone(fn, *args)` is the form in which XLA runs a single sample."""


class Path(NamedTuple):
    """How one pass of a solve runs."""

    name: str
    backend: str
    """`"native"` or `"xla"`."""
    detail: str
    """What the kernel holds, or why XLA is used."""


_PATHS = contextvars.ContextVar[list[Path]]("paths")


@contextlib.contextmanager
def noting_paths() -> Iterator[list[Path]]:
    """Those that are chosen while programs are lowered."""
    token = _PATHS.set(paths := list[Path]())
    try:
        yield paths
    finally:
        _PATHS.reset(token)


def on_xla(job: Job, reason: str, inputs: PyTree) -> PyTree:
    """The `inputs` of a program that gets no kernel, marked with the `reason`."""
    path = xla_path(job, reason)
    return jax.tree.map(lambda x: _note_p.bind(x, path=path) if eqx.is_array(x) else x, inputs)


def xla_path(job: Job, reason: str) -> Path:
    if job.insisted:
        raise ValueError(
            f'The {job.name} cannot run as a native kernel, since {reason}. Pass backend="auto".'
        )
    return Path(job.name, "xla", f"No kernel is generated, since {reason}.")


def note(path: Path) -> None:
    if path not in (paths := _PATHS.get([])):
        paths.append(path)


def _lower_note(_: object, x: object, *, path: Path) -> PyTree:
    note(path)
    return [x]


_note_p = Primitive("adjoint_note_path")
_note_p.def_impl(lambda x, path: x)
_note_p.def_abstract_eval(lambda x, path: x)
batching.defvectorized(_note_p)
mlir.register_lowering(_note_p, _lower_note)
