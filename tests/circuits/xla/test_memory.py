"""The memory check against XLA's own assignment of buffers. These programs never run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits import _calls
from adjoint.circuits._dispatch import backend
from benchmarks import h100, workloads

H = qc.PauliSum([1.0, 0.5, 0.3, 0.2], ["Z0 Z1", "Z2", "X3", "Y1 X4"])
ZS = [qc.Expval(qc.PauliSum([1.0], [f"Z{wire}"])) for wire in range(5)]
MATRIX = np.diag(np.float32([1, 2, 3, 4])) + np.float32(1)
SEVERAL = [
    qc.Var(H),
    qc.Probs([3, 1]),
    qc.DensityMatrix([4, 2]),
    qc.Expval(qc.Hermitian(MATRIX, [4, 0])),
    qc.Var(qc.Hermitian(MATRIX, [1, 3])),
]


def calls(qubits, *more_gates):
    """Functions of a circuit's angles, by name, and those angles."""
    work = workloads.unstructured(0, qubits, count=60)
    circuit = qc.Circuit(qubits, [*work.circuit().gates, *more_gates])

    def measured(wanted, **options):
        return lambda x: qc.measure(circuit.with_angles(x), wanted, backend="xla", **options)

    def gradient(wanted):
        return jax.grad(lambda x: sum(jnp.sum(abs(y) ** 2) for y in measured(wanted)(x)))

    energy = measured(qc.Expval(H))
    return {
        "value": energy,
        "gradient": jax.grad(energy),
        "several": measured(SEVERAL),
        "gradient of several": gradient(SEVERAL),
        "batch": lambda x: jax.vmap(jax.grad(energy))(jnp.stack([x, x + 1, x + 2])),
        "large batch": lambda x: jax.vmap(jax.grad(energy))(x[None] + jnp.arange(4096)[:, None]),
        "jacrev": jax.jacrev(measured(ZS)),
        "jacfwd": jax.jacfwd(measured(ZS, gradient="forward")),
        "hessian product": lambda x: jax.jvp(jax.grad(energy), (x,), (x + 1,))[1],
    }, np.float32(work.angles)


@pytest.fixture
def counted(monkeypatch):
    """The bytes that each check asks for. Only a call that is traced anew is checked."""
    found = []

    def record(qubits, dtype, states, purpose, mesh, beside):
        found.append((states * dtype.itemsize << qubits) + beside)

    monkeypatch.setattr(backend, "check_fits", record)
    return found


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "qubits"),
    [
        ("gradient", 16),
        *[
            pytest.param(name, qubits, marks=pytest.mark.slow)
            for name, qubits in {
                "value": 20,
                "several": 20,
                "gradient of several": 20,
                "batch": 19,
                "large batch": 5,
                "jacrev": 21,
                "jacfwd": 22,
                "hessian product": 23,
            }.items()
        ],
    ],
)
def test_the_check_counts_no_less_than_xla_takes_on_a_cpu(name, qubits, counted):
    functions, angles = calls(qubits)
    with jax.enable_x64(False):
        memory = jax.jit(functions[name]).lower(angles).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= max(counted)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("value", 3.1), ("gradient", 4.3), ("jacrev", 12)])
def test_a_gate_with_many_controls_on_an_h100(name, most, counted, monkeypatch):
    if missing := h100.what_is_missing():
        pytest.skip(missing)
    monkeypatch.setattr(backend, "_XLA_ON_CPU", backend.XLA)
    functions, angles = calls(24, qc.MultiControlledX(wires=range(12)))
    with jax.enable_x64(False):
        memory = h100.compile_for_h100(functions[name], angles).memory_analysis()
    assert memory.temp_size_in_bytes <= min(max(counted), most * (8 << 24))


def test_a_jacobian_takes_as_many_costates_as_fit(counted, monkeypatch):
    monkeypatch.setenv("ADJOINT_MEMORY_BYTES", str(limit := 17 * (8 << 25)))
    functions, angles = calls(25)
    with jax.enable_x64(False):
        jax.eval_shape(functions["jacrev"], angles)
    assert 0.8 * limit < max(counted) <= limit


def test_a_call_that_passes_the_check_and_runs_out_of_memory(monkeypatch):
    def state_when_xla_says(message):
        def fail(*_):
            raise jax.errors.JaxRuntimeError(message)

        monkeypatch.setattr(_calls, "execute", fail)
        return qc.state(qc.Circuit(10), backend="xla")

    with pytest.raises(MemoryError, match=r"10 qubits takes 8192 bytes.*fewer qubits.*allocate 9"):
        state_when_xla_says("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        state_when_xla_says("INTERNAL: Something else.")
