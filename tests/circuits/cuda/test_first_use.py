"""From a user's first call to the kernel: build, cache, check, verdict and dispatch.

The host emulation stands in for the card, and the CPU for its platform.
"""

import dataclasses
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint._gpu import check
from adjoint._gpu.build import BuildError
from adjoint._gpu.check import CardBusy, Verdict
from adjoint.circuits._base.ffi import KernelUnavailable
from adjoint.circuits._dispatch import backend, self_check
from adjoint.circuits._dispatch.backend import NATIVE_KERNELS, Native
from benchmarks import cuda_kernel

from .. import random_inputs as rand
from .. import reference as ref
from ..run.test_padding import dense, drawn, ours
from .test_emulation import BARRIERS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("emulation")]
Z, CARD = qc.PauliSum([1.0], ["Z0"]), cuda_kernel.EMULATED_CARD
FASTER, SLOWER = Verdict(True, "", 0.001, 0.008), Verdict(True, "", 0.008, 0.001)


@pytest.fixture
def start(monkeypatch, request):
    """As a new process would find things. Each outcome given is that of a check on one card, which
    no other test has. With none, the check really runs."""

    def start(*outcomes, card=CARD, **changes):
        first_use = dataclasses.replace(cuda_kernel.emulated_first_use(), **changes)
        if outcomes:
            names = (f"{request.node.name} {number}" for number in range(len(outcomes)))
            cards = {card._replace(name=name): str(number) for number, name in enumerate(names)}

            def run_apart(trial, platform, selector, scratch):
                if isinstance(outcome := outcomes[int(selector)], Exception):
                    raise outcome
                return outcome

            first_use.find_cards = lambda: cards
            monkeypatch.setattr(check, "run_apart", run_apart)
        row = Native(first_use.find, True, lambda: first_use.verdict)
        monkeypatch.setitem(NATIVE_KERNELS, "cpu", row)
        backend._warn_once.cache_clear()
        jax.clear_caches()

    yield start
    jax.clear_caches()


def slope(name="auto"):
    return jax.jit(jax.grad(lambda a: qc.expval(qc.Circuit(1, [qc.RX(a, 0)]), Z, backend=name)))


def takes_the_kernel(name="auto"):
    return "@adjoint_cuda_backward" in slope(name).lower(0.3).as_text()


def the_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [takes_the_kernel(), takes_the_kernel()] == [False, False]
    (warning,) = caught
    assert qc.backend_info().detail in str(warning.message)
    return str(warning.message)


@pytest.mark.filterwarnings("ignore:Circuits will run on XLA")
def test_the_emulation_passes_the_real_check_and_a_later_process_reads_its_verdict(start, caplog):
    """Either may win the race."""
    start()
    taken, info = takes_the_kernel(), qc.backend_info()
    assert info.agrees, info.detail
    assert taken == (info.backend == "native") == (info.kernel_seconds < info.xla_seconds)
    rand.assert_close(slope("native")(0.3), -np.sin(0.3))

    start()
    caplog.clear()
    assert (qc.backend_info().kernel_seconds, caplog.messages) == (info.kernel_seconds, [])


def test_only_native_takes_a_kernel_that_was_slower(start):
    start(SLOWER)
    assert "agreed with XLA, and took 8 ms where XLA took 1 ms" in the_one_warning()
    assert (qc.backend_info().backend, qc.backend_info().agrees) == ("xla", True)
    assert takes_the_kernel("native")


def test_the_command_for_a_card_checks_and_times_both_back_ends():
    command = sys.executable, "-m", "benchmarks.gpu", "--small", "unstructured-18"
    said = subprocess.check_output(command, cwd=Path(cuda_kernel.__file__).parents[1], text=True)
    timed = re.findall(r"\| (adjoint, [\w ]+) \| [\d.]+ m?s \|.*\| \d\.\de-0[5-8] \|", said)
    assert timed == ["adjoint, emulated kernel", "adjoint, XLA"], said


@pytest.mark.filterwarnings("error")
def test_auto_takes_a_kernel_that_was_faster(start, caplog):
    start(FASTER)
    assert takes_the_kernel()
    rand.assert_close(slope()(0.3), -np.sin(0.3))
    (said,) = caplog.messages
    assert said.startswith("adjoint is checking its kernel for circuits against XLA on the ")
    for info in qc.backend_info(), pickle.loads(pickle.dumps(qc.backend_info())):
        name, detail = info
        assert (name, detail) == ("native", "the host: it " + str(FASTER))
        assert (info.agrees, info.kernel_seconds, info.xla_seconds) == (True, 0.001, 0.008)
    assert "1 ms where XLA took 8 ms" in detail


def test_outside_jit_a_new_circuit_compiles_nothing(start, compilations):
    start(FASTER)
    for seed in range(8):
        ops, terms, angles = drawn(seed)
        energy, expected = ours(ops, terms), dense(ops, terms)
        rand.assert_close(energy(angles), expected(angles))
        rand.assert_close(jax.grad(energy)(angles), ref.gradient(expected, angles), 1e-7)
        if seed == 1:
            warm = len(compilations)
    assert 0 < warm == len(compilations)
    assert qc.backend_info().detail.startswith("the host")


def test_outside_jit_xla_takes_the_tangents_of_the_kernels_plan(start):
    start(FASTER)
    first = jax.grad(lambda a: qc.expval(qc.Circuit(2, [qc.RX(a, 1), qc.CNOT([1, 0])]), Z))
    rand.assert_close(jax.grad(first)(0.3), -np.cos(0.3))


def test_an_exported_program_does_not_need_the_kernel(start):
    start(FASTER)
    assert "@adjoint" not in jax.export.export(slope())(0.3).mlir_module()


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        (Verdict(False, "its state differs"), r"(?m)failed its check: its state differs\.$"),
        (
            Verdict(None, "it ended with status -11"),
            r"status -11\. It is checked again after a day",
        ),
    ],
    ids=["wrong", "crashed"],
)
def test_a_kernel_that_fails_on_one_of_the_cards_is_not_used(start, verdict, cause):
    start(FASTER, verdict, SLOWER)
    assert re.search(cause, the_one_warning())
    assert qc.backend_info().agrees is verdict.agrees
    with pytest.raises(KernelUnavailable, match=cause):
        takes_the_kernel("native")


def test_a_kernel_that_cannot_be_built_gives_the_cause(start):
    def find_compiler(_):
        raise BuildError("c++ was not found. Install g++")

    start(find_compiler=find_compiler)
    assert "could not be built: c++ was not found. Install g++." in the_one_warning()
    assert qc.backend_info().agrees is None


def test_on_a_card_that_admits_one_process_native_checks_in_that_one(start, monkeypatch):
    """And that check refuses a kernel with a barrier left out."""
    start(CardBusy("CUDA_ERROR_DEVICE_UNAVAILABLE"))
    assert "CUDA_ERROR_DEVICE_UNAVAILABLE. The next run tries again" in the_one_warning()
    monkeypatch.setattr(self_check, "_QUBITS", 11)
    monkeypatch.setenv("ADJOINT_SKIP_BARRIER", BARRIERS[-1])
    with pytest.raises(KernelUnavailable, match="in complex64, its gradient differs"):
        takes_the_kernel("native")


def test_in_a_job_of_several_processes_only_native_takes_the_kernel(start, monkeypatch):
    start(FASTER)
    monkeypatch.setattr("jax.process_count", lambda: 2)
    assert 'pass backend="native" in all' in the_one_warning()
    assert takes_the_kernel("native")


@pytest.mark.parametrize(("kibibytes", "wires", "room"), [(64, 10, 10), (32, 7, 2)])
def test_a_matrix_too_wide_for_the_card_runs_on_xla(start, monkeypatch, kibibytes, wires, room):
    """In complex128, `room` wires are the most that fit."""
    start(FASTER, card=CARD._replace(shared_bytes=kibibytes << 10))
    monkeypatch.setenv("ADJOINT_SHARED_BYTES", str(kibibytes << 10))
    rng = np.random.default_rng(0)
    first = rand.random_unitary(rng, 1)
    matrix = np.kron(
        first, np.kron(rand.random_unitary(rng, 5), rand.random_unitary(rng, wires - 6))
    )

    def energy(angle, matrix, name="auto"):
        wires = len(matrix).bit_length() - 1
        gates = qc.RY(angle, 0), qc.QubitUnitary(matrix, range(wires))
        return qc.expval(qc.Circuit(wires, gates), Z, backend=name)

    def exact(angle):
        return np.abs(first @ [np.cos(angle / 2), np.sin(angle / 2)]) ** 2 @ [1, -1]

    lowered = jax.jit(jax.value_and_grad(energy)).lower(0.3, matrix)
    assert ("@adjoint_cuda_backward" in lowered.as_text()) == (wires <= room)
    rand.assert_close(lowered.compile()(0.3, matrix), (exact(0.3), ref.slope(exact, 0.3, 1, 1e-4)))
    with pytest.raises(
        ValueError, match=rf'{room + 1} wires.*room for {room} on this card.*"auto"'
    ):
        jax.jit(energy, static_argnums=2).lower(0.3, np.eye(2 << room, dtype=complex), "native")
