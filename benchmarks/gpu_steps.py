"""The steps of `python -m benchmarks.gpu`. Each checks its contenders, and prints their rows."""

import contextlib
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint.circuits._dispatch.backend import XLA
from adjoint.circuits._dispatch.first_use import FirstUse
from adjoint.circuits.cuda.backend import CudaKernel

from . import classifier, contenders, cuda_kernel, gpu_odes, plain_jax, training, workloads
from .contenders import Contender
from .harness import check_agreement, show_seconds, time_in_turn, time_once

HEADER = (
    "| Workload | Contender | Time | Over our best | In transfers | Error | First call |\n"
    "|---|---|---|---|---|---|---|"
)
SELF_CHECK = "self-check"
_TOLERANCES = {np.float32: 2e-3, np.float64: 1e-9}


class Setting(NamedTuple):
    small: bool
    kernel: bool
    """Whether there is a CUDA kernel to time."""
    emulation: bool
    """Whether that is its build for the host."""
    bandwidth: float


class Bench:
    def __init__(self, setting: Setting, seconds: float) -> None:
        self.setting, self.failed = setting, False
        # The rest of the step's time is for the contender under way, and for the timing.
        self.last_start = time.monotonic() + 0.6 * seconds
        self.platform = "cpu" if setting.emulation else "cuda"
        self.kernel_name = "adjoint, emulated kernel" if setting.emulation else "adjoint, kernel"
        self.first_use = cuda_kernel.emulated_first_use() if setting.emulation else FirstUse(XLA)

    def find_kernel(self) -> CudaKernel:
        return self.first_use.find(insisted=True)

    def qubits(self, on_a_card: int) -> int:
        return on_a_card // 4 if self.setting.small else on_a_card

    def back_ends(self, make: Callable[[str], Contender]) -> dict[str, Contender]:
        kernel = {self.kernel_name: make("native")} if self.setting.kernel else {}
        return kernel | {"adjoint, XLA": make("xla")}

    def compare(
        self,
        label: str,
        field: Mapping[str, Contender],
        tolerance: float,
        expected: object = None,
        state_bytes: int | None = None,
    ) -> None:
        """Times the contenders that agree with `expected`, or else with the first of them."""
        ready, first_calls, errors = {}, {}, {}
        for name, call in field.items():
            if time.monotonic() > self.last_start:
                _row(label, name, "left out, for time")
                continue
            try:
                first_calls[name], result = time_once(call)
                if expected is None:
                    expected, errors[name] = result, "the reference"
                else:
                    errors[name] = f"{check_agreement(name, result, expected, tolerance):.1e}"
            except Exception as error:  # a peer may raise anything
                _row(label, name, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
                too_large = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
                self.failed |= _is_ours(name) and not too_large
            else:
                ready[name] = call
        seconds = time_in_turn(ready, rounds=1 if self.setting.small else 3)
        best = min((taken for name, taken in seconds.items() if _is_ours(name)), default=np.nan)
        for name, taken in seconds.items():
            transfers = f"{taken * self.setting.bandwidth / state_bytes:.0f}" if state_bytes else ""
            times = show_seconds(taken), f"{taken / best:.3g}", transfers
            _row(label, name, *times, errors[name], show_seconds(first_calls[name]))

    def compare_circuits(
        self,
        name: str,
        amplitudes: int,
        dtype: type,
        field: Mapping[str, Contender],
        expected: object = None,
    ) -> None:
        amplitude = np.result_type(dtype, 1j)
        label, state_bytes = f"{name}, {amplitude}", amplitudes * amplitude.itemsize
        self.compare(label, field, _TOLERANCES[dtype], expected, state_bytes)


def _is_ours(contender: str) -> bool:
    return contender.startswith("adjoint")


def _row(*cells: str) -> None:
    print("|", " | ".join([*cells, *[""] * (7 - len(cells))]), "|", flush=True)


def _on_cpu(compute: Callable[[], object]) -> object:
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(compute())


def check_kernel(bench: Bench) -> None:
    """As at a user's first call. The kernel is built and checked, unless the cache has it."""
    seconds, _ = time_once(bench.find_kernel)
    said = str(bench.first_use.verdict)
    _row(SELF_CHECK, bench.kernel_name, said, "", "", "", show_seconds(seconds))


def _lightning(work: workloads.Workload, dtype: type) -> dict[str, Contender]:
    packages = "pennylane_lightning", "pennylane_lightning.lightning_gpu_ops"
    if not all(map(importlib.util.find_spec, packages)):
        return {}
    return contenders.lightning(work, "lightning.gpu", np.result_type(dtype, 1j))


def _circuit_field(bench: Bench, work: workloads.Workload, dtype: type) -> dict[str, Contender]:
    ours = bench.back_ends(lambda backend: contenders.ours(work, backend, dtype))
    return ours | _lightning(work, dtype)


def _from_the_cpu(work: workloads.Workload) -> object:
    """In double precision. Past 20 qubits that would take too long."""
    return _on_cpu(lambda: contenders.ours(work, "xla")()) if work.qubits <= 20 else None


def circuit(bench: Bench, work: workloads.Workload, dtype: type) -> None:
    field = _circuit_field(bench, work, dtype)
    bench.compare_circuits(work.name, 2**work.qubits, dtype, field, _from_the_cpu(work))


def unstructured(bench: Bench, qubits: int) -> None:
    circuit(bench, workloads.unstructured(0, bench.qubits(qubits)), np.float32)


def layered(bench: Bench, qubits: int, dtype: type) -> None:
    work = workloads.layered(bench.qubits(qubits))
    inputs = work.qubits, jnp.asarray(work.angles, dtype)
    field = {"gate-by-gate adjoint": lambda: plain_jax.layered_gate_by_gate_adjoint(*inputs)}
    field |= _circuit_field(bench, work, dtype)
    if qubits <= 20:  # it keeps a state for every gate
        field["JAX backpropagation"] = lambda: plain_jax.layered_backpropagation(*inputs)
    bench.compare_circuits(work.name, 2**work.qubits, dtype, field, _from_the_cpu(work))


def tiles(bench: Bench) -> None:
    """The kernel's settings, which were chosen by counts alone. The default is first."""
    work, field = workloads.layered(bench.qubits(26)), {}
    angles = jnp.asarray(work.angles, np.float32)

    def contender(kernel: CudaKernel) -> Contender:
        energy = contenders.energy_function(work, backend="native")

        def call() -> tuple[jax.Array, jax.Array]:
            with cuda_kernel.as_native(kernel, bench.platform):
                return energy(angles)

        return call

    if not bench.setting.kernel:
        return
    changes = [{}, *({"thread_bits": bits} for bits in (7, 9))]
    changes += [{"run_bytes": size} for size in (32, 128)]
    changes += [{"most_blocks": count} for count in (512, 8192)]
    for kernel in (dataclasses.replace(bench.find_kernel(), **change) for change in changes):
        sizes = f"{kernel.most_blocks} blocks of {2**kernel.thread_bits}"
        field[f"{bench.kernel_name}, {sizes}, runs of {kernel.run_bytes} B"] = contender(kernel)
    bench.compare_circuits(work.name, 2**work.qubits, np.float32, field)


def classify(bench: Bench) -> None:
    expected = _on_cpu(lambda: classifier.ours(backend="xla")())
    field = bench.back_ends(functools.partial(classifier.ours, np.float32))
    field |= classifier.plain(np.float32)
    amplitudes = len(classifier.FEATURES) << classifier.QUBITS
    bench.compare_circuits("classifier-8", amplitudes, np.float32, field, expected)


def neural_ode(bench: Bench, name: str) -> None:
    problem = gpu_odes.NeuralOde(name)
    expected = _on_cpu(problem.reference)
    with jax.enable_x64(False):
        bench.compare(f"ODE {name}", problem.field(), 1e-2, expected)


def at_one_tolerance(bench: Bench, name: str, tolerance: float, samples: int = 0) -> None:
    """There is no time to search for equal accuracy, so each row shows its error."""
    sizes = [64 if bench.setting.small else samples] * (samples > 0)
    with jax.enable_x64(name != "conv-relu"):
        contest = training.BENCHMARKS[name](*sizes)
        field = {
            f"adjoint {who}" if who in ("continuous", "discrete") else who: contender(tolerance)
            for who, contender in contest.contenders.items()
        }
        bench.compare(f"ODE {name}", field, 10 * contest.error)


STEPS: dict[str, Callable[[Bench], None]] = {
    SELF_CHECK: check_kernel,
    "unstructured-18": functools.partial(unstructured, qubits=18),
    "layered-26": functools.partial(layered, qubits=26, dtype=np.float32),
    "ensemble": lambda bench: at_one_tolerance(bench, "ensemble", 1e-7, 65536),
    "stiff-ensemble": lambda bench: at_one_tolerance(bench, "stiff-ensemble", 1e-6, 65536),
    "ode-shared": functools.partial(neural_ode, name="shared"),
    "ode-per-sample": functools.partial(neural_ode, name="per-sample"),
    "water-14": lambda bench: circuit(bench, workloads.water(), np.float64),
    "unstructured-24": functools.partial(unstructured, qubits=24),
    "tiles": tiles,
    "classifier-8": classify,
    "transmon": lambda bench: at_one_tolerance(bench, "transmon", 1e-7),
    "lagrangian": lambda bench: at_one_tolerance(bench, "lagrangian", 1e-5),
    "conv-relu": lambda bench: at_one_tolerance(bench, "conv-relu", 1e-4),
    "layered-20": functools.partial(layered, qubits=20, dtype=np.float32),
    "layered-26-double": functools.partial(layered, qubits=26, dtype=np.float64),
    # The gate-by-gate adjoint holds ten statevectors, so this is its largest in 80 GB.
    "layered-29": functools.partial(layered, qubits=29, dtype=np.float32),
}
"""The most telling first, in case time runs out."""


def run(name: str, setting: Setting, seconds: float) -> None:
    """The whole of a step's process."""
    jax.config.update("jax_enable_x64", True)
    bench, chosen = Bench(setting, seconds), contextlib.nullcontext()
    if setting.kernel and name != SELF_CHECK:
        chosen = cuda_kernel.as_native(bench.find_kernel(), bench.platform)
    with chosen:
        STEPS[name](bench)
    raise SystemExit(int(bench.failed))
