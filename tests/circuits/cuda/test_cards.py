"""The build for real cards, and programs that call it. Only the last test needs a card.

The whole library is built for an H100, or for `ADJOINT_TEST_ARCHITECTURES="75 90 120"`.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint._gpu import build
from adjoint.circuits._base.ffi import KernelUnavailable
from adjoint.circuits._dispatch.backend import NATIVE_KERNELS
from adjoint.circuits.cuda.backend import HANDLERS, SOURCES
from benchmarks import contenders, cuda_counts, cuda_kernel, workloads

from .trial import CASES, trial

HAS_CARD = jax.default_backend() == "gpu"
ARCHITECTURES = os.environ.get("ADJOINT_TEST_ARCHITECTURES", "90").split()


def lowered(backend):
    work = workloads.layered(5, layers=1)
    traced = contenders.energy_function(work, backend=backend).trace(np.float32(work.angles))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_gradient_is_three_calls_of_the_kernel():
    with cuda_kernel.as_native(cuda_counts.H100_KERNEL, "cuda"):
        calls = re.findall(r"custom_call @(adjoint\w+)", lowered("auto"))
    assert sorted(calls) == [f"adjoint_cuda_{name}" for name in ("apply", "backward", "forward")]


@pytest.mark.skipif(HAS_CARD, reason="there is a card")
@pytest.mark.filterwarnings("error")
def test_a_host_with_no_card_lowers_for_cuda_on_xla():
    assert "@adjoint_cuda" not in lowered("auto")
    with pytest.raises(KernelUnavailable, match=r'no such card here\. Pass backend="auto"'):
        lowered("native")


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_call_on_the_cpu_beside_a_card_does_not_look_for_its_kernel(monkeypatch, backend):
    row = NATIVE_KERNELS["cuda"]._replace(find=lambda _: pytest.fail("It was looked for."))
    monkeypatch.setitem(NATIVE_KERNELS, "cuda", row)
    monkeypatch.setattr("adjoint.circuits._dispatch.backend._is_here", lambda _: True)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    with jax.default_device(jax.devices("cpu")[0]):
        assert qc.expval(qc.Circuit(1, []), qc.PauliSum([1.0], ["Z0"]), backend=backend) == 1
        assert qc.backend_info().backend == "native"


def nvcc_for(architectures):
    try:
        return build.find_nvcc(map(int, architectures))
    except build.BuildError as error:
        pytest.skip(str(error))


def assert_every_kernel_fits_its_registers(report, architectures):
    """Some releases of ptxas spill a register or two. An array in memory takes 128 bytes."""
    kernels = re.findall(r"entry function '\w+' for 'sm_(\d+)'.*?(\d+) bytes stack", report, re.S)
    assert sorted(card for card, _ in kernels) == sorted(architectures * 14)
    assert [(card, stack) for card, stack in kernels if int(stack) > 32] == []


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    nvcc, library = nvcc_for(ARCHITECTURES), tmp_path_factory.mktemp("cuda") / "kernel.so"
    verbose = nvcc._replace(flags=(*nvcc.flags, "-Xptxas=-v"))
    return library, build.compile_library(SOURCES, verbose, library)


@pytest.mark.slow
def test_the_library_builds_and_loads(built):
    library, report = built
    assert_every_kernel_fits_its_registers(report, ARCHITECTURES)
    assert all(hasattr(ctypes.CDLL(library), name) for name in HANDLERS)


@pytest.mark.slow
def test_the_device_code_compiles_for_the_other_architectures(tmp_path):
    """From one PTX, which takes longer to make than any machine code."""
    others = ["75", "80", "86", "89", "100", "120"]
    targets = "-arch=compute_75", "-code=" + ",".join(f"sm_{one}" for one in others)
    flags = "-std=c++17", "-fatbin", "-Xptxas=-v", "-allow-unsupported-compiler", *targets
    command = *nvcc_for(others).program, *flags, SOURCES / "kernels.cu", "-o", tmp_path / "fatbin"
    assert_every_kernel_fits_its_registers(build.run(command), others)


CODE = "".join(re.sub(r"//.*", "", path.read_text()) for path in SOURCES.iterdir())


def test_no_sum_is_atomic():
    assert "exchange(" in CODE
    assert "atomic" not in CODE.lower()


def test_the_handlers_make_no_call_that_a_cuda_graph_forbids():
    """None of these allocates, waits, or asks after a stream."""
    assert set(re.findall(r"\b(cu(?:da)?[A-Z]\w+)\(", CODE)) == {
        *("cudaLaunchKernel", "cudaMemsetAsync", "cudaMemcpyAsync"),
        *("cudaGetDevice", "cudaDeviceGetAttribute", "cudaFuncSetAttribute", "cudaGetErrorString"),
    }


_COMPILE = """
import ctypes, sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
from benchmarks import contenders, cuda_counts, cuda_kernel, h100, workloads
if missing := h100.what_is_missing():
    sys.exit(print("skip", missing))
library = ctypes.CDLL(sys.argv[1])
for name in cuda_kernel.HANDLERS:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="CUDA")
work = workloads.layered(26)
with cuda_kernel.as_native(cuda_counts.H100_KERNEL, "cuda"):
    energy = contenders.energy_function(work, backend="native")
    compiled = h100.compile_for_h100(energy, np.float32(work.angles))
print(compiled.memory_analysis().temp_size_in_bytes / (8 << 26))
"""


@pytest.mark.slow
def test_a_gradient_compiles_for_an_h100_to_a_cuda_graph_and_two_statevectors(
    built, tmp_path, monkeypatch
):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    root = Path(cuda_kernel.__file__).parents[1]
    said = subprocess.check_output([sys.executable, "-c", _COMPILE, built[0]], cwd=root, text=True)
    if said.startswith("skip"):
        pytest.skip(said.removeprefix("skip "))
    assert 2 <= float(said) < 2.01
    # The members of a graph are indented under it.
    (thunks,) = (file.read_text() for file in tmp_path.glob("*after_thunk_passes.txt"))
    assert re.findall(r"(?m)^( *)\d+: kCustomCall", thunks) == ["    "] * 3, thunks


@pytest.mark.skipif(not HAS_CARD, reason="there is no card")
@pytest.mark.parametrize("case", [*CASES, (16, "complex64", False)], ids=str)
def test_the_trials_on_a_card(case):
    one, kernel = trial(*case), NATIVE_KERNELS["cuda"].find(True)
    one.check(first := one.run(kernel))
    jax.tree.map(np.testing.assert_array_equal, one.run(kernel), first)
    one.check(one.run(kernel, padded=True))
