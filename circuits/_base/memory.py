"""Refuses, while tracing, a circuit that cannot fit in memory."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_UNITS = "bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"
_REMEDY = (
    "Use fewer qubits or float32 angles, take fewer samples or measurements in one call, or split "
    "the state over devices with mesh=."
)


@functools.cache
def _host_bytes() -> int:
    if not hasattr(os, "sysconf"):
        return 2**48
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


@functools.cache
def _own_bytes(device: jax.Device) -> int | None:
    return (device.memory_stats() or {}).get("bytes_limit")


def _least_bytes(devices: Sequence[jax.Device], count: int) -> int:
    """What each device has, among the `count` largest. Those of the host share its memory."""
    limits = sorted(_own_bytes(device) or _host_bytes() // count for device in devices)
    return limits[-count]


def _device_bytes(mesh: Mesh | None) -> int:
    if mesh is not None and mesh.local_devices:
        return _least_bytes(mesh.local_devices, len(mesh.local_devices))
    # A trace does not show which devices it will run on, only how many a `shard_map` takes.
    default, around = jax.default_device.value, jax.sharding.get_abstract_mesh()
    count = math.prod(around.shape[axis] for axis in around.manual_axes)
    if isinstance(default, jax.Device) and count == 1:
        return _least_bytes([default], 1)
    devices = jax.local_devices(backend=getattr(default, "platform", default))
    return _least_bytes(devices, min(count, len(devices)))


def available_bytes(mesh: Mesh | None = None) -> int:
    """The least memory of a device in use, unless `ADJOINT_MEMORY_BYTES` gives another figure."""
    if not (text := os.environ.get("ADJOINT_MEMORY_BYTES")):
        return _device_bytes(mesh)
    try:
        return int(float(text))
    except (ValueError, OverflowError):
        raise ValueError(f"ADJOINT_MEMORY_BYTES is {text!r}. Give a number of bytes.") from None


def _readable(count: int) -> str:
    power = max(count.bit_length() - 1, 0) // 10
    if power >= len(_UNITS):
        return f"at least 2^{count.bit_length() - 1} bytes"
    return f"{count} bytes ({count / 1024**power:.3g} {_UNITS[power]})"


def check_fits(
    qubits: int, dtype: DTypeLike, states: int, purpose: str, mesh: Mesh | None, beside: int = 0
) -> None:
    """`beside` counts the bytes that are needed for gates, on top of the statevectors."""
    needed = (states * np.dtype(dtype).itemsize << qubits) + beside
    if needed > (available := available_bytes(mesh)):
        raise MemoryError(
            f"{purpose} needs {_readable(needed)}, for {states} statevector{'s' * (states != 1)} "
            f"of {qubits} qubits in {np.dtype(dtype)}{' and the matrices of gates' * bool(beside)}"
            f", but {_readable(available)} are available. {_REMEDY}"
        )


def check_density_fits(
    qubits: int, outcomes: int, dtype: DTypeLike, count: int, purpose: str
) -> None:
    """Each outcome of a measurement that is kept doubles a density matrix."""
    needed = count * np.dtype(dtype).itemsize << 2 * qubits + outcomes
    if needed > (available := available_bytes()):
        kept = f", with {outcomes} measured outcomes kept at once," * bool(outcomes)
        raise MemoryError(
            f"{purpose} needs {_readable(needed)}, for {count} density matrices of {qubits} qubits"
            f"{kept} in {np.dtype(dtype)}, but {_readable(available)} are available. Use fewer "
            f"qubits{' or outcomes' * bool(outcomes)}, or float32 angles and rates."
        )


@contextlib.contextmanager
def explaining_exhaustion(qubits: int) -> Iterator[None]:
    """A call can pass `check_fits` and still fail, since other arrays take memory too."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise MemoryError(
            f"This circuit ran out of memory. Each statevector of {qubits} qubits takes "
            f"{_readable(8 << qubits)} in complex64, and twice that in complex128. Free other "
            f"arrays on the device. {_REMEDY} XLA reported: {str(error).splitlines()[0]}"
        ) from error
