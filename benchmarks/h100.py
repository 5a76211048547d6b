"""Compiles for an H100 with XLA's own CUDA compiler, down to ptxas, and needs no card.

It needs JAX's CUDA plugin at jaxlib's exact version, and a CUDA toolkit. Nothing runs, and a host
callback cannot be compiled.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jaxlib
from jax.experimental import topologies

from adjoint._gpu.build import BuildError
from adjoint._gpu.cards import Card
from adjoint._threads import nvrtc, targets

from .harness import time_once

_MEMORY_BYTES = 84_929_347_584
# XLA's GpuTargetConfigProto, for the SXM card with 80 GB. With no driver version, XLA would leave
# custom calls and matrix products out of its CUDA graphs.
_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024
  threads_per_warp: 32
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  threads_per_core_limit: 2048
  core_count: 132
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  device_memory_size: 84929347584
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
  driver_version: "13.0.0"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def toolkit() -> Path | None:
    nvcc = shutil.which("nvcc")
    homes = os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"
    return next((Path(home) for home in homes if home and Path(home, "bin/ptxas").exists()), None)


@functools.cache
def _on_card() -> jax.sharding.Sharding:
    card = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.NamedSharding(jax.sharding.Mesh(card.devices, "card"), jax.P())


def what_is_missing() -> str | None:
    """Why this process cannot compile for an H100, if it cannot."""
    if toolkit() is None:
        return "No CUDA toolkit was found. Install one, and set CUDA_HOME to it."
    try:
        _on_card()
    except NotImplementedError:
        return (
            "JAX's CUDA plugin is not loaded. Set JAX_PLATFORMS=cpu, and run: "
            f"pip install jax-cuda13-plugin=={jaxlib.__version__}"
        )
    return None


def has_nvrtc() -> bool:
    try:
        return bool(nvrtc.version())
    except BuildError:
        return False


@contextlib.contextmanager
def generated_kernels() -> Iterator[list[tuple[float, str]]]:
    """Lets small solves have kernels, as if an H100 had passed its check. Lists NVRTC's seconds and
    its log for each that was not in the cache."""
    builds, compile_cubin = [], nvrtc.compile_cubin

    def timed(source: str, architecture: int) -> tuple[bytes, str]:
        seconds, (cubin, log) = time_once(lambda: compile_cubin(source, architecture))
        builds.append((seconds, log))
        return cubin, log

    card = targets.Cuda(lambda: {Card("H100", 90, 232448, ""): "0"}, is_on_trial=True)
    with (
        mock.patch.dict(targets.TARGETS, cuda=card),
        mock.patch.multiple(targets, driver_call=mock.DEFAULT, driver_function=lambda _: None),
        mock.patch.object(nvrtc, "compile_cubin", timed),
    ):
        yield builds


def lower_for_h100(
    fn: Callable[..., Any], *arguments: Any, sharding: jax.sharding.Sharding | None = None
) -> jax.stages.Lowered:
    """Traced as on a card, which needs no plugin. Only shapes and dtypes are read."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    # Some code asks for the default back end, and JAX's caches of traces do not know that.
    jax.clear_caches()
    try:
        with (
            mock.patch("jax.default_backend", return_value="cuda"),
            mock.patch.dict(os.environ, ADJOINT_MEMORY_BYTES=str(_MEMORY_BYTES)),
        ):
            return jax.jit(fn).trace(*shapes).lower(lowering_platforms=("cuda",))
    finally:
        jax.clear_caches()


def compile_for_h100(fn: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
    lowered = lower_for_h100(fn, *arguments, sharding=_on_card())
    # Autotuning would run kernels.
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": str(toolkit())})
