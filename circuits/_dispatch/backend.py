"""The one table from platform to back end."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from adjoint._tracing.placement import default_device

from .._base.ffi import KernelUnavailable
from .._base.memory import available_bytes, check_fits
from .._kernel.interface import Kernel
from .._xla import tuning
from .._xla.backend import XlaKernel
from .._xla.memory import Load, memory_needed
from ..native import backend as native

if TYPE_CHECKING:
    from adjoint._gpu.check import Verdict

    from .first_use import FirstUse

BackendName = Literal["auto", "native", "xla"]


class Native(NamedTuple):
    find: Callable[[bool], Kernel]
    """Told whether the user insisted on it. Raises `KernelUnavailable`, with cause and remedy."""
    built_at_first_use: bool = False
    """If so, it is looked for only once a call is known to run on its platform."""
    verdict: Callable[[], "Verdict | None"] = lambda: None
    """Of its check against XLA, after `find`."""


@functools.cache
def _cuda() -> "FirstUse":
    from .first_use import FirstUse  # only a machine with a card pays for this import

    return FirstUse(fallback=XLA)


NATIVE_KERNELS = {
    "cpu": Native(lambda _: native.find_kernel()),
    "cuda": Native(lambda insisted: _cuda().find(insisted), True, lambda: _cuda().verdict),
}
"""By JAX's name for the platform, as in `jax.export`. Every other platform runs on XLA."""

XLA = XlaKernel(tuning.for_gpu)
_XLA_ON_CPU = XlaKernel(tuning.for_cpu)


def xla_for(platform: str | None) -> XlaKernel:
    return _XLA_ON_CPU if platform == "cpu" else XLA


@dataclasses.dataclass(frozen=True)
class Backend:
    """A call's kernels by platform, which is known only once its program is lowered."""

    kernels: tuple[tuple[str, Kernel], ...] = ()
    insisted: bool = False
    mesh: Mesh | None = None
    """The devices that the state is split over."""
    automatic: bool = False
    """Whether to take a kernel that is built at first use, if it proves itself."""
    measured: int = 0
    """The vectors that the call's measurements may hold, beside each state."""

    def on(self, platform: str | None, exporting: bool = False) -> Kernel:
        """An exported program may run on another machine, which has no build of ours."""
        for own, kernel in self.kernels:
            if own == platform:
                return kernel
        row = NATIVE_KERNELS.get(platform or "")
        if self.insisted:
            return _insist(row, platform)
        if (
            row
            and row.built_at_first_use
            and self.automatic
            and not exporting
            and _is_here(platform)
        ):
            try:
                return row.find(False)
            except KernelUnavailable as error:
                _warn_once(str(error))
        return xla_for(platform)

    def memory_needed(self, load: Load) -> tuple[int, int]:
        """The statevectors, and the bytes beside them: the least that a kernel of ours needs, or
        the most that XLA does."""
        platform = _default_platform()
        kernel = dataclasses.replace(self, insisted=False).on(platform)
        if load.order:
            in_place = kernel.in_place and kernel.carries_tangents
        else:
            in_place = kernel.in_place or self.insisted
        if in_place and (kernel.undoes_channels or not load.has_channels):
            return load.states + load.costates, 0
        return memory_needed(xla_for(platform).tuning, load, self.measured)

    def check_fits(self, load: Load, purpose: str) -> None:
        states, beside = self.memory_needed(load)
        check_fits(load.qubits, load.dtype, states, purpose, self.mesh, beside)

    def costates_that_fit(self, qubits: int, dtype: np.dtype) -> int:
        """For one state, as in a Jacobian."""
        needs = (self.memory_needed(Load(qubits, dtype, costates=count)) for count in (1, 2))
        one, two = ((states * dtype.itemsize << qubits) + beside for states, beside in needs)
        return 1 + (available_bytes(self.mesh) - one) // (two - one)


def _insist(row: Native | None, platform: str | None) -> Kernel:
    if row is None:
        raise ValueError(
            f'backend="native" runs on {" and ".join(NATIVE_KERNELS)} only, but this program is '
            'being compiled for another platform. Pass backend="auto".'
        )
    if not _is_here(platform):
        raise KernelUnavailable(
            f"The {platform} kernel is built for the card that runs it, and JAX finds no such "
            'card here. Pass backend="auto".'
        )
    return row.find(True)


def _is_here(platform: str | None) -> bool:
    """A program can be lowered for a platform that this machine lacks."""
    try:
        return bool(jax.local_devices(backend=platform))
    except RuntimeError:
        return False


def platform_of(device: jax.Device) -> str:
    """JAX calls every maker's GPU "gpu", but lowers for "cuda" or "rocm"."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def _default_platform() -> str:
    return platform_of(default_device())


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Circuits will run on XLA, which is slower. {reason}", stacklevel=2)


def choose_backend(name: BackendName) -> Backend:
    if name not in ("auto", "native", "xla"):
        raise ValueError(f'backend={name!r} is not known. Pass "auto", "native" or "xla".')
    kernels = []
    for platform, row in NATIVE_KERNELS.items():
        if name != "xla" and not row.built_at_first_use:
            try:
                kernels.append((platform, row.find(name == "native")))
            except KernelUnavailable as error:
                if platform == _default_platform():
                    if name == "native":
                        raise
                    _warn_once(str(error))
    return Backend(tuple(kernels), insisted=name == "native", automatic=name == "auto")


class _Choice(NamedTuple):
    backend: Literal["native", "xla"]
    detail: str
    """What the kernel was built for and how its check went, or why XLA is used."""


class BackendInfo(_Choice):
    """It unpacks as a pair. The figures of the check are attributes only."""

    agrees: bool | None = None
    kernel_seconds: float | None = None
    xla_seconds: float | None = None

    def __new__(cls, backend: Literal["native", "xla"], detail: str, **check: object) -> Self:
        info = super().__new__(cls, backend, detail)
        vars(info).update(check)
        return info


def backend_info() -> BackendInfo:
    """Which path `backend="auto"` takes on JAX's default device, as a pair `(backend, detail)`.

    `backend` is `"native"` or `"xla"`. `detail` says what the kernel was built for, or why XLA is
    used.

    On an NVIDIA GPU this builds the CUDA kernel and checks it against XLA, unless the cache has the
    result. The attribute `agrees` then says whether the two gave the same numbers, and
    `kernel_seconds` and `xla_seconds` are their times for one gradient. Each is `None` if it was
    not measured.
    """
    if (row := NATIVE_KERNELS.get(_default_platform())) is None:
        return BackendInfo("xla", f"The default device is a {default_device().platform.upper()}.")
    try:
        choice = _Choice("native", row.find(False).name)
    except KernelUnavailable as error:
        choice = _Choice("xla", str(error))
    if (verdict := row.verdict()) is None:
        return BackendInfo(*choice)
    return BackendInfo(
        choice.backend,
        f"{choice.detail}: it {verdict}" if choice.backend == "native" else choice.detail,
        agrees=verdict.agrees,
        kernel_seconds=verdict.kernel_seconds,
        xla_seconds=verdict.xla_seconds,
    )
