"""Builds a generated kernel for a platform, and hands it to the launcher."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import jax

from .._gpu.admission import Admission, Unavailable, refuse_in_a_job
from .._gpu.build import built_library, find_host_compiler, run
from .._gpu.cache import cached, digest
from .._gpu.cards import Card, driver_call, driver_function, local_cards
from .._gpu.check import Trial, Verdict
from .._translate import Kernel
from . import nvrtc

_FOLDER = Path(__file__).parent
_NAME = "samples"


class Target(Protocol):
    name: str
    most_slots: int
    """Threads that have a workspace at one time."""

    def is_here(self) -> bool:
        """A program can be lowered for a platform that this machine lacks."""

    def admit(self, trial: Trial, insisted: bool) -> None:
        """Raises `Unavailable`, `BuildError` or `OSError`, unless kernels may run here."""

    def load(self, kernel: Kernel) -> int:
        """Returns the key by which the launcher knows it."""


@functools.cache
def launcher() -> ctypes.CDLL:
    library = ctypes.CDLL(
        str(built_library("launcher", _FOLDER / "src", find_host_compiler(), True))
    )
    library.adjoint_register.argtypes = ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
    return library


@functools.cache
def handler_for(platform: str) -> str:
    name = f"adjoint_samples_{platform}"
    target = "CUDA" if platform == "cuda" else platform
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(launcher()[name]), platform=target)
    return name


def _key_of(*parts: object) -> int:
    return int(digest(repr(parts).encode()), 16) >> 1


@dataclasses.dataclass
class Host:
    name: str = "the CPU"
    most_slots: int = os.cpu_count() or 1

    def is_here(self) -> bool:
        return True

    def admit(self, trial: Trial, insisted: bool) -> None:
        find_host_compiler()

    def load(self, kernel: Kernel) -> int:
        compiler = find_host_compiler()
        # -O2 runs about a tenth faster, and takes up to twice as long to compile.
        effort = "-O0" if jax.config.read("jax_disable_most_optimizations") else "-O1"
        flags = *compiler.flags, effort, "-std=c++17", "-shared", "-w", "-fno-math-errno"
        key = kernel.source, flags, compiler.version

        def make(file: Path) -> None:
            (source := file.with_suffix(".cc")).write_text(kernel.source)
            run([*compiler.program, *flags, source, "-o", file])

        # At the first use, the launcher is built meanwhile.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            built = thread.submit(launcher)
            library = cached(f"{_NAME}.so", key, None, make, lambda file: ctypes.CDLL(str(file)))
        built.result().adjoint_register(number := _key_of(key), library.run_samples, None)
        return number


@dataclasses.dataclass
class Cuda:
    """Tests put mocks in place of the card and its driver."""

    find_cards: Callable[[], dict[Card, str]] = local_cards
    name: str = "the GPU"
    most_slots: int = 65536
    """About twice what an H100 holds at once."""
    is_on_trial: bool = False
    _admissions: dict[Trial, Admission] = dataclasses.field(default_factory=dict)
    _cubins: dict[int, bytes] = dataclasses.field(default_factory=dict)
    """Those that are loaded. The driver may read one at any later time."""

    @functools.cached_property
    def cards(self) -> dict[Card, str]:
        return self.find_cards()

    def is_here(self) -> bool:
        try:
            return bool(self.cards)
        except RuntimeError:  # JAX has no such platform
            return False

    def admit(self, trial: Trial, insisted: bool) -> None:
        if len({card.architecture for card in self.cards}) > 1:
            raise Unavailable("the cards differ. Choose one kind with CUDA_VISIBLE_DEVICES")
        if self.is_on_trial:
            return
        refuse_in_a_job(insisted)
        if trial not in self._admissions:
            launcher()
            tried = functools.partial(_tried, trial)
            self._admissions[trial] = Admission(self.cards, "cuda", _NAME, _build_key(), tried)
        self._admissions[trial].require(insisted)

    def load(self, kernel: Kernel) -> int:
        architecture = next(iter(self.cards)).architecture
        key = kernel.source, architecture, nvrtc.version()
        if (number := _key_of(key)) in self._cubins:
            return number

        def make(file: Path) -> None:
            file.write_bytes(nvrtc.compile_cubin(kernel.source, architecture)[0])

        cubin = cached(f"{_NAME}.cubin", key, None, make, Path.read_bytes)
        # A library belongs to no context, so one load serves every card.
        library, entry, no_options = ctypes.c_void_p(), ctypes.c_void_p(), (None, None, 0)
        driver_call("cuLibraryLoadData", ctypes.byref(library), cubin, *no_options, *no_options)
        driver_call("cuLibraryGetKernel", ctypes.byref(entry), library, b"run_samples")
        launcher().adjoint_register(number, entry, driver_function("cuLaunchKernel"))
        self._cubins[number] = cubin
        return number


CUDA = Cuda()
TARGETS: dict[str, Target] = {"cpu": Host(), "cuda": CUDA}
"""By JAX's name for the platform."""


def _build_key() -> object:
    files = [x for name in ("_threads", "_translate") for x in (_FOLDER.parent / name).rglob("*")]
    sources = sorted(x for x in files if x.suffix in (".py", ".h", ".cc"))
    return digest(b"".join(map(Path.read_bytes, sources))), nvrtc.version()


def _tried(trial: Trial) -> Verdict:
    CUDA.is_on_trial = True
    try:
        return trial()
    finally:
        CUDA.is_on_trial = False
