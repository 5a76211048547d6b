"""How a `vmap` becomes a kernel, and when it does not. A mock driver stands in for a card."""

import ctypes
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint._gpu import admission, cards
from adjoint._gpu.check import CardBusy, Verdict
from adjoint._threads import launch, nvrtc, primitive, targets
from adjoint._threads.paths import noting_paths

from .programs import OPTIONAL, by_kernel, kernel_of

CARD = cards.Card("Mock", 90, 0, "")


def wave(x, y):
    return jnp.sin(x) * y, x.sum()


def paths_of(fn, *args):
    with noting_paths() as paths:
        return jax.jit(lambda *x: fn(*x))(*args), paths


def test_nested_vmaps_share_one_kernel_whatever_each_maps():
    def nested(fn):
        return jax.vmap(jax.vmap(jax.vmap(fn, (1, None)), (None, 0)), (0, None), 1)

    x, y = np.random.default_rng(0).normal(size=(4, 2, 3)), np.arange(10.0).reshape(5, 2)
    found, (path,) = paths_of(nested(by_kernel(wave)), x, y)
    assert "for 60 samples" in path.detail
    jax.tree.map(np.testing.assert_allclose, found, nested(wave)(x, y))


def test_a_summed_result_is_summed_over_the_nearest_vmap_only():
    x = np.arange(24.0).reshape(2, 3, 4)
    inner = jax.vmap(by_kernel(wave, summed=(False, True)), (0, None), (0, None))
    np.testing.assert_array_equal(jax.vmap(inner, (0, None))(x, 1.0)[1], x.sum((1, 2)))


def test_a_kernel_is_built_once_for_any_number_of_samples(monkeypatch):
    fn = jax.jit(jax.vmap(by_kernel(lambda x: x * 1.25, OPTIONAL)))
    fn(np.ones(3))
    monkeypatch.setattr(targets, "run", lambda _: pytest.fail("It was built again."))
    np.testing.assert_array_equal(fn(np.ones(700)), 1.25)
    assert fn(np.ones(0)).shape == (0,)


def test_a_compiled_function_is_translated_once_for_all_its_callers(monkeypatch):
    inner = jax.jit(by_kernel(lambda x: x * 1.5))
    assert inner(2.0) == 3
    monkeypatch.setattr(launch, "translate", lambda *_: pytest.fail("It was translated again."))
    assert jax.jit(lambda x: inner(x) + 1)(2.0) == 4


def test_a_thread_whose_memory_would_pass_the_limit_is_not_made():
    def long(k):
        return jax.lax.fori_loop(0, k, lambda j, x: x.at[j].set(1), jnp.zeros(2**18)).sum()

    found, (path,) = paths_of(jax.vmap(by_kernel(long, OPTIONAL)), np.arange(2))
    assert found.tolist() == [0, 1]
    assert (path.backend, "2097152 bytes for each thread" in path.detail) == ("xla", True)


def test_with_no_compiler_xla_is_used_after_a_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    primitive._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="no-such-compiler was not found. Install g"):
        found, (path,) = paths_of(jax.vmap(by_kernel(jnp.cos, OPTIONAL)), np.zeros(2))
    assert (found.tolist(), path.backend) == ([1, 1], "xla")
    with pytest.raises(ValueError, match=r'was not found.*Pass backend="auto"'):
        jax.vmap(by_kernel(jnp.cos))(np.zeros(2))


@pytest.mark.parametrize(
    ("verdict", "refusals"),
    [
        (Verdict(True, "", 1, 2), [None, None]),
        (Verdict(True, "", 2, 1), ["where XLA took", None]),
        (Verdict(False, "it differed"), ["it differed", "it differed"]),
        (CardBusy("full"), ["could not use the card", "failed here"]),
    ],
)
def test_a_card_gets_kernels_once_they_have_passed(monkeypatch, verdict, refusals):
    def verdict_on(*given):
        asked.append(given)
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    def trial():
        return Verdict(False, "failed here")

    asked, cuda = [], targets.Cuda(lambda: {CARD: "0"})
    monkeypatch.setattr(admission, "verdict_on", verdict_on)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    for insisted, refusal in enumerate(refusals):
        if refusal is None:
            cuda.admit(trial, insisted)
        else:
            with pytest.raises(admission.Unavailable, match=refusal):
                cuda.admit(trial, insisted)
    assert len(asked) == 1


_AS_CUDA = """
#include <string.h>
#define __CUDACC__
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
"""
_DRIVER = """
extern "C" int cuLibraryLoadData(void** library, const char* cubin, ...) {
  *library = &blockIdx;
  return strcmp(cubin, "cubin for 90");
}
extern "C" int cuLibraryGetKernel(void** kernel, void* library, const char* name) {
  *kernel = (void*)run_samples;
  return library != &blockIdx || strcmp(name, "run_samples");
}
extern "C" int cuLaunchKernel(decltype(run_samples)* kernel, unsigned blocks, unsigned, unsigned,
    unsigned threads, unsigned, unsigned, unsigned, void* stream, void** given, void**) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
      kernel(*(Buffers*)given[0], *(i64*)given[1], *(i64*)given[2]);
  return stream != (void*)7;
}
"""


def test_the_cuda_entry_point_and_its_launch_serve_more_samples_than_slots(monkeypatch, tmp_path):
    def count(k):
        return jax.lax.fori_loop(0, k, lambda j, x: x.at[j].set(j), jnp.zeros(300)).sum()

    kernel, driver = kernel_of(count, 1), tmp_path / "driver.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", driver]
    subprocess.run(command, input=_AS_CUDA + kernel.source + _DRIVER, text=True, check=True)
    monkeypatch.setattr(cards, "_DRIVER", str(driver))
    monkeypatch.setattr(nvrtc, "version", lambda: "mock")
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda _, sm: (b"cubin for %d" % sm, ""))
    key = targets.Cuda(lambda: {CARD: "0"}).load(kernel)

    samples, slots = 101, 40
    ks, sums, workspace = np.arange(samples + 1), np.full(samples + 1, -1.0), np.ones((41, 300))
    assert kernel.workspace_bytes == workspace[0].nbytes
    buffers = (ctypes.c_void_p * 3)(*(x.ctypes.data for x in (ks, sums, workspace)))
    sizes = map(ctypes.c_int64, (samples, slots))
    start = targets.launcher().adjoint_launch
    assert start(ctypes.c_int64(key), ctypes.c_void_p(7), buffers, *sizes) == 0
    np.testing.assert_array_equal(sums, [*(ks * (ks - 1) / 2)[:-1], -1])
    assert workspace[-1].all()


def test_no_name_in_a_kernel_hides_a_type():
    source = kernel_of(lambda x: [jnp.cumsum(x * k) for k in range(40)], np.ones(100)).source
    names = set(re.findall(r"(?:int|const \w+) (\w+) =", source))
    assert len(names) > 64
    assert {name[0] for name in names if name[1:].isdigit()}.isdisjoint("iufc")


def test_a_fault_of_the_translator_leaves_xla(monkeypatch):
    monkeypatch.setattr(launch, "translate", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="translation failed with ZeroDivisionError"):
        assert jax.jit(by_kernel(jnp.exp, OPTIONAL))(0.0) == 1
