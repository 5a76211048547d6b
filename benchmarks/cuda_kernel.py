"""The host emulation of the CUDA kernel as a stand-in for a card, and a way to choose a kernel."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

from adjoint._gpu import build
from adjoint._gpu.cards import Card
from adjoint.circuits._base.ffi import register_handlers
from adjoint.circuits._dispatch.backend import NATIVE_KERNELS, Native, xla_for
from adjoint.circuits._dispatch.first_use import FirstUse
from adjoint.circuits.cuda.backend import HANDLERS, SOURCES, CudaKernel

EMULATED_CARD = Card("emulated H100", 90, 227 << 10, "no driver")


def host_compiler(_: Iterable[int] = (), flags: Iterable[str] = ("-O1",)) -> build.Compiler:
    own = "-DADJOINT_EMULATE", "-fPIC", *flags, "-xc++"
    return build.Compiler(("g++",), own, build.run(["g++", "--version"]), "the host")


def load_emulation() -> Path:
    """From the same cache as a card's build. A process can load only one build."""
    library = build.built_library("circuits", SOURCES, host_compiler())
    register_handlers(library, HANDLERS, "cpu")
    return library


def emulated_first_use() -> FirstUse:
    """As on a card, but with the CPU for its platform."""
    return FirstUse(xla_for("cpu"), "cpu", lambda: {EMULATED_CARD: ""}, host_compiler, 8)


def as_native(kernel: CudaKernel, platform: str) -> contextlib.AbstractContextManager:
    """While this holds, calls that are traced take `kernel` as their native one, with no check."""
    return mock.patch.dict(NATIVE_KERNELS, {platform: Native(lambda _: kernel)})
