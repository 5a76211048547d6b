"""The CUDA kernel's own source, built for the host, behind the real handlers and primitives."""

import ctypes
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint._gpu.build import compile_library
from adjoint.circuits._kernel.interface import GateSpec
from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits.cuda import _geometry, _tiling
from adjoint.circuits.cuda._encoding import encode_forward
from adjoint.circuits.cuda.backend import HANDLERS, SOURCES
from benchmarks import cuda_kernel

from .. import random_inputs as rand
from .. import reference as ref
from .. import test_random_circuits as random_circuits
from ..native.test_kernel import check_against_reference, rotation_layers
from .trial import CASES, KERNEL, trial

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
BARRIERS = [
    f"{source.name}:{number}"
    for source in sorted(SOURCES.iterdir())
    for number, line in enumerate(source.read_text().splitlines(), 1)
    if re.match(r"\s*barrier\(\);", line)
]


@pytest.fixture(scope="module", autouse=True)
def _emulation_is_native(emulation):
    with cuda_kernel.as_native(KERNEL, "cpu"):
        yield


@pytest.mark.parametrize(("qubits", "dtype"), random_circuits.CASES[1:])
def test_random_circuits_with_every_measurement(monkeypatch, qubits, dtype):
    monkeypatch.setattr(random_circuits, "outcome", random_circuits.outcome.__wrapped__)
    random_circuits.test_results_and_gradients_match_the_reference(qubits, dtype, "native")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_order_of_threads_gives_the_same_bits(monkeypatch, case):
    trial(*case).check(first := trial(*case).run(KERNEL))
    for order in "1", "2":
        monkeypatch.setenv("ADJOINT_THREAD_ORDER", order)
        jax.tree.map(np.testing.assert_array_equal, trial(*case).run(KERNEL), first)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_padded_plans_give_the_same_numbers(monkeypatch, case):
    monkeypatch.setenv("ADJOINT_THREAD_ORDER", "2")
    # More blocks than the first stages have tiles.
    trial(*case).check(trial(*case).run(dataclasses.replace(KERNEL, most_blocks=8), padded=True))


@pytest.mark.parametrize("kibibytes", [64, 99, 163, 227])
def test_the_largest_tile_runs_in_each_cards_shared_memory(monkeypatch, kibibytes):
    """A padded launch asks for room for as many sums as any stage may have."""
    kernel = dataclasses.replace(KERNEL, shared_bytes=kibibytes << 10, thread_bits=9)
    one = trial(12, "complex128", False, every_gate=False)
    monkeypatch.setenv("ADJOINT_SHARED_BYTES", str(kernel.shared_bytes))
    one.check(one.run(kernel, padded=True))


def test_a_tile_that_is_planned_for_a_larger_card_is_refused(monkeypatch):
    monkeypatch.setenv("ADJOINT_SHARED_BYTES", str(64 << 10))
    kernel = dataclasses.replace(KERNEL, shared_bytes=99 << 10, thread_bits=9)
    with pytest.raises(Exception, match="this card gives a block 65536"):
        trial(12, "complex128", False, every_gate=False).run(kernel)


# What XLA asks a handler when it is registered.
_ASK_FOR_TRAITS = """
#include "xla/ffi/api/c_api.h"
extern "C" bool may_join_a_graph(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata{XLA_FFI_Metadata_STRUCT_SIZE};
  XLA_FFI_Metadata_Extension question{
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, &question.extension_base};
  return !handler(&frame) && metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}
"""


def test_the_handlers_tell_xla_that_they_may_join_a_cuda_graph(emulation, tmp_path):
    (tmp_path / "ask.cc").write_text(_ASK_FOR_TRAITS)
    compile_library(tmp_path, cuda_kernel.host_compiler(), tmp_path / "ask.so")
    ask = ctypes.CDLL(tmp_path / "ask.so").may_join_a_graph
    ask.restype = ctypes.c_bool
    assert all(ask(ctypes.CDLL(emulation)[name]) for name in HANDLERS)


def check_in_three_orders(monkeypatch, kernel):
    one = trial(12, "complex128", False, every_gate=False)
    for order in "012":
        monkeypatch.setenv("ADJOINT_THREAD_ORDER", order)
        one.check(one.run(kernel))


# The final sum has several warps only where there are many blocks.
MANY_BLOCKS = dataclasses.replace(KERNEL, most_blocks=64)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_trial_fails_without_any_one_barrier(monkeypatch, barrier):
    monkeypatch.setenv("ADJOINT_SKIP_BARRIER", barrier)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_in_three_orders(monkeypatch, MANY_BLOCKS if barrier.startswith("sums") else KERNEL)


@pytest.mark.parametrize("kernel", [KERNEL, MANY_BLOCKS], ids=["few blocks", "many blocks"])
def test_that_trial_passes_with_every_barrier(monkeypatch, kernel):
    check_in_three_orders(monkeypatch, kernel)
    assert len(BARRIERS) >= 10


def test_the_trials_under_the_sanitizers(tmp_path):
    flags = "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    library = tmp_path / "sanitized.so"
    compile_library(SOURCES, cuda_kernel.host_compiler(flags=flags), library)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python is not built with the sanitizer, and never frees all that it allocates. New buffers
    # are filled with NaN, since a card's are not zero either.
    options = f"detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size={2**30}"
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.trial", library],
        env={**os.environ, **settings, "ADJOINT_THREAD_ORDER": "3"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "All trials agree.\n"), done.stderr


@pytest.mark.parametrize(("dtype", "thread_bits"), [(np.float32, 5), (np.float64, 9)])
def test_plans_searched_and_cut_as_for_a_large_state(monkeypatch, dtype, thread_bits):
    monkeypatch.setattr(_tiling, "_LARGE_FROM_QUBITS", 1)
    monkeypatch.setattr(_geometry, "_SUM_BYTES", 256 << thread_bits - 5)
    rng = np.random.default_rng(thread_bits)
    # The last wire is never woken, though it controls a gate.
    ops = [*rotation_layers(rng, 13), rand.random_op(rng, "CRZ", [13, 2])]
    ops.append(rand.random_op(rng, "RY", [4])._replace(controls=(13,), values=(0,)))
    with cuda_kernel.as_native(
        dataclasses.replace(KERNEL, thread_bits=thread_bits, most_blocks=2048), "cpu"
    ):
        check_against_reference(rng, 14, ops, dtype)


def test_a_batch_of_jacobians_in_some_of_the_angles():
    rng, qubits = np.random.default_rng(1), 10
    early, late = rotation_layers(rng, qubits)[:40], rotation_layers(rng, qubits)[:40]
    words, trained = rand.random_words(rng, qubits, 3), rand.circuit_of(qubits, late)
    batch = np.asarray(trained.angles) + rng.normal(size=(3, 1))

    def ours(angles):
        gates = map(rand.gate_of, early + rand.with_angles(late, angles))
        observables = [qc.PauliSum([1.0], [word]) for word in words]
        return jnp.stack(qc.expval(qc.Circuit(qubits, gates), observables, backend="native"))

    def dense(angles):
        state = ref.run(qubits, early + rand.with_angles(late, angles))
        return np.array([np.vdot(state, ref.apply_pauli_sum([1], [w], state)).real for w in words])

    direction = rng.normal(size=batch.shape[1])
    expected = np.stack([ref.slope(dense, angles, direction, 1e-4) for angles in batch])
    assert abs(expected).max() > 1e-3
    rand.assert_close(jax.jit(jax.vmap(jax.jacrev(ours)))(batch) @ direction, expected, 1e-9)


def test_no_gates_and_no_samples():
    z = qc.PauliSum([1.0], ["Z0"])
    assert qc.expval(qc.Circuit(2, []), z, backend="native") == 1
    circuit = qc.Circuit(1, [qc.RX(0.0, 0)])
    gradient = jax.grad(lambda a: qc.expval(circuit.with_angles(a), z, backend="native"))
    assert jax.vmap(gradient)(jnp.zeros((0, 1))).shape == (0, 1)
    rand.assert_close(gradient(jnp.array([0.3])), -np.sin([0.3]))


def test_indices_of_more_than_32_bits(emulation, tmp_path):
    """Eleven of 36 wires are woken, so the rest of the state is never touched."""
    rng, qubits, wires = np.random.default_rng(0), 36, [0, 1, 2, 3, 4, 5, 20, 32, 33, 34, 35]
    ops = rotation_layers(rng, len(wires))
    spread = [op._replace(wires=tuple(wires[wire] for wire in op.wires)) for op in ops]
    gates = rand.circuit_of(qubits, spread)._gates
    blocks = blocks_of(qubits, gates._operations)
    entries = np.asarray(jax.jit(blocks.entries)(gates._angles.flat(), np.zeros(0, complex)))
    geometry = dataclasses.replace(KERNEL, thread_bits=5).geometry(entries.dtype)
    encoded = encode_forward(GateSpec(blocks, entries.dtype, True), geometry)
    launches = encoded.attribute([], 1, 1)[2:].reshape(-1, 5)
    digits = np.arange(2 ** len(wires))[:, None] >> np.arange(len(wires))[None, ::-1] & 1
    indices = digits @ (1 << qubits - 1 - np.array(wires))
    numbers = [len(encoded.plan), qubits, *encoded.pass_table, len(entries), *encoded.plan]
    numbers += [*entries.view(float), len(launches), *launches[:, :2].ravel(), *indices]

    source, program = Path(__file__).with_name("sparse_forward.cc"), tmp_path / "sparse_forward"
    subprocess.run(
        ["g++", "-std=c++17", "-I", SOURCES, source, emulation, "-o", program], check=True
    )
    done = subprocess.run(
        program, input=" ".join(map(str, numbers)), capture_output=True, text=True
    )
    if done.returncode == 2:
        pytest.skip("this system will not reserve a terabyte of addresses")
    rand.assert_close(np.array(done.stdout.split(), float).view(complex), ref.run(len(wires), ops))
