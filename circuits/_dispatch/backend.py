"""The one table from platform to back end."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from .._base.ffi import KernelUnavailable
from .._base.memory import check_fits
from .._kernel.interface import Kernel
from .._xla import tuning
from .._xla.backend import XlaKernel
from ..native import backend as native
from .self_check import checked_cuda_kernel

BackendName = Literal["auto", "native", "xla"]


class Native(NamedTuple):
    find: Callable[[], Kernel]
    """Raises `KernelUnavailable`, with the cause and the remedy."""
    automatic: bool
    """Whether `backend="auto"` takes it, as well as `backend="native"`. If not, it is looked for
    only once a program is lowered for its platform."""


NATIVE_KERNELS = {
    "cpu": Native(native.find_kernel, automatic=True),
    # It has never run on a card, so it must be asked for, and first agree with XLA there.
    "cuda": Native(checked_cuda_kernel, automatic=False),
}
"""By JAX's name for the platform, as in `jax.export`. Every other platform runs on XLA."""

XLA: Kernel = XlaKernel(tuning.for_gpu)
_XLA_ON_CPU: Kernel = XlaKernel(tuning.for_cpu)


def xla_for(platform: str | None) -> Kernel:
    return _XLA_ON_CPU if platform == "cpu" else XLA


@dataclasses.dataclass(frozen=True)
class Backend:
    """A call's kernels by platform, which is known only once its program is lowered."""

    kernels: tuple[tuple[str, Kernel], ...] = ()
    insisted: bool = False
    mesh: Mesh | None = None
    """The devices that the state is split over."""

    def on(self, platform: str | None) -> Kernel:
        for own, kernel in self.kernels:
            if own == platform:
                return kernel
        if not self.insisted:
            return xla_for(platform)
        if platform in NATIVE_KERNELS:
            return NATIVE_KERNELS[platform].find()
        raise ValueError(
            f'backend="native" runs on {" and ".join(NATIVE_KERNELS)} only, but this program is '
            'being compiled for another platform. Pass backend="auto".'
        )

    def check_fits(
        self, qubits: int, dtype: DTypeLike, purpose: str, *, gradient: bool, samples: int = 1
    ) -> None:
        """XLA holds each vector twice, and up to one more in matrices, indices and products."""
        in_place = self.insisted or dict(self.kernels).get(_default_platform(), XLA).in_place
        vectors = 2 if gradient else 1
        states = vectors if in_place else 2 * vectors + 1
        check_fits(qubits, dtype, samples * states, purpose, self.mesh)


def platform_of(device: jax.Device) -> str:
    """JAX calls every maker's GPU "gpu", but lowers for "cuda" or "rocm"."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def _default_platform() -> str:
    return platform_of(jax.devices()[0])


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Circuits will run on XLA, which is slower. {reason}", stacklevel=2)


def choose_backend(name: BackendName) -> Backend:
    if name not in ("auto", "native", "xla"):
        raise ValueError(f'backend={name!r} is not known. Pass "auto", "native" or "xla".')
    kernels = []
    for platform, row in NATIVE_KERNELS.items():
        if name != "xla" and row.automatic:
            try:
                kernels.append((platform, row.find()))
            except KernelUnavailable as error:
                if platform == _default_platform():
                    if name == "native":
                        raise
                    _warn_once(str(error))
    return Backend(tuple(kernels), insisted=name == "native")


class BackendInfo(NamedTuple):
    backend: Literal["native", "xla"]
    detail: str
    """The kernel's instruction set, or why XLA is used."""


def backend_info() -> BackendInfo:
    """Which path `backend="auto"` takes on JAX's default device."""
    row = NATIVE_KERNELS.get(_default_platform())
    if row is None or not row.automatic:
        return BackendInfo("xla", f"The default device is a {jax.default_backend().upper()}.")
    try:
        return BackendInfo("native", row.find().name)
    except KernelUnavailable as error:
        return BackendInfo("xla", str(error))
