"""XLA's own CUDA compiler, for an H100. The bounds are on counts, and nothing runs."""

import jax
import numpy as np
import pytest

from adjoint._threads import nvrtc
from benchmarks import gpu_counts, h100
from benchmarks.hlo_counts import Module

from ..threads import test_operations
from . import test_lowering

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


@pytest.fixture(autouse=True)
def _compiler():
    if missing := h100.what_is_missing():
        pytest.skip(missing)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("layered-26", {"transfers": 120, "launches": 700, "decisions": 0, "states_held": 4.2}),
        ("unstructured-24", {"transfers": 450, "launches": 1000, "states_held": 4.3}),
        ("water-14", {"launches": 1000, "decisions": 0}),
        ("ode-step", {"launches": 45}),
        ("ode-backward-step", {"launches": 135}),
    ],
)
def test_counts(name, most):
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        row, _ = gpu_counts.WORKLOADS[name]()
    assert row.launches > 0
    assert all(getattr(row, count) <= bound for count, bound in most.items()), row


@pytest.mark.parametrize(
    "fn", [test_lowering.hybrid_circuit, test_lowering.solve_with_jumps_and_events]
)
def test_adaptive_solves_compile_in_double_precision(fn):
    compiled = h100.compile_for_h100(jax.value_and_grad(fn), np.zeros(2))
    assert len(Module(compiled.as_text()).open_loops()) >= 2


def test_an_ensemble_takes_a_few_launches_and_no_decision():
    if not h100.has_nvrtc():
        pytest.skip('NVRTC was not found. Run pip install "nvidia-cuda-nvrtc==13.*"')
    row, text = gpu_counts.WORKLOADS["ensemble"]()
    assert text.count('custom_call_target="adjoint_samples_cuda"') == 2
    assert (row.launches <= 20, row.decisions) == (True, 0), row


def test_nvrtc_compiles_every_operation():
    if not h100.has_nvrtc():
        pytest.skip('NVRTC was not found. Run pip install "nvidia-cuda-nvrtc==13.*"')
    for source in test_operations.sources():
        cubin, _ = nvrtc.compile_cubin(source, 75)
        assert cubin.startswith(b"\x7fELF")
