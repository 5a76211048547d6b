"""The NVIDIA cards that this process uses, as their driver describes them."""

import ctypes
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax

_DRIVER = "libcuda.so.1"
_DRIVER_RELEASE = Path("/sys/module/nvidia/version")
# CUdevice_attribute, in cuda.h.
_MAJOR, _MINOR, _SHARED_BYTES_PER_BLOCK = 75, 76, 97


class Card(NamedTuple):
    """A kind of card. Two that are equal get the same kernel and the same verdict."""

    name: str
    architecture: int
    """The compute capability, as 86 for sm_86."""
    shared_bytes: int
    """The most shared memory that a block may ask for."""
    driver: str


def local_cards() -> dict[Card, str]:
    """Each kind that JAX uses here, with a `CUDA_VISIBLE_DEVICES` that selects one of that kind.

    Raises `OSError` if the driver does not answer.
    """
    devices = jax.local_devices(backend="cuda")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards: dict[Card, str] = {}
    for ordinal in (device.local_hardware_id for device in devices):
        selector = visible.split(",")[ordinal].strip() if visible else str(ordinal)
        cards.setdefault(_describe(ordinal), selector)
    return cards


def driver_function(name: str) -> Any:
    return ctypes.CDLL(_DRIVER)[name]


def driver_call(function: str, *arguments: object) -> None:
    if status := driver_function(function)(*arguments):
        raise OSError(f"the CUDA driver's {function} failed with error {status}")


def _describe(ordinal: int) -> Card:
    def ask(function: str, *arguments: int) -> int:
        driver_call(function, ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    driver_call("cuInit", 0)
    device, name = ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    driver_call("cuDeviceGetName", name, len(name), device)
    major, minor, shared_bytes = (
        ask("cuDeviceGetAttribute", attribute, device)
        for attribute in (_MAJOR, _MINOR, _SHARED_BYTES_PER_BLOCK)
    )
    # The API gives only the version of CUDA that the driver supports. WSL has no such file.
    release = _DRIVER_RELEASE.read_text() if os.access(_DRIVER_RELEASE, os.R_OK) else ""
    version = f"{ask('cuDriverGetVersion')} {release}".strip()
    return Card(name.value.decode(), 10 * major + minor, shared_bytes, version)
