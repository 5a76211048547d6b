"""One 16-qubit gradient, with the state split over two processes of two devices each.

Run `python -m examples.two_processes`. It starts both processes on this machine. On a cluster,
start `work` once on each host instead, with the first host's address.
"""

import json
import socket
import subprocess
import sys

import jax
import numpy as np

from adjoint import circuits as qc

PROCESSES, QUBITS = 2, 16
ANGLES = np.random.default_rng(0).normal(size=(3, QUBITS, 2))


def energy_and_gradient(mesh: jax.sharding.Mesh | None) -> tuple[jax.Array, jax.Array]:
    words = [f"Z{q} Z{q + 1}" for q in range(QUBITS - 1)] + [f"X{q}" for q in range(QUBITS)]
    hamiltonian = qc.PauliSum(np.ones(len(words)), words)

    def energy(angles: jax.Array) -> jax.Array:
        return qc.expval(qc.hardware_efficient(angles), hamiltonian, mesh=mesh)

    return jax.jit(jax.value_and_grad(energy))(ANGLES)


def work(address: str, rank: int) -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, PROCESSES, rank, coordinator_bind_address=address)
    energy, gradient = energy_and_gradient(jax.make_mesh((jax.device_count(),), ("state",)))
    result = {"devices": jax.device_count(), "energy": float(energy), "gradient": gradient.tolist()}
    print("result", json.dumps(result))


def launch() -> list[dict]:
    """Each process's result."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.two_processes", address]
    workers = [
        subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True)
        for rank in range(PROCESSES)
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    if any(worker.returncode for worker in workers):
        raise RuntimeError("A worker failed. Its error is printed above.")
    return [json.loads(output.partition("result ")[2].splitlines()[0]) for output in outputs]


def main() -> None:
    for rank, result in enumerate(launch()):
        print(
            f"process {rank}: energy {result['energy']:.12f} on {result['devices']} devices, "
            f"gradient norm {np.linalg.norm(result['gradient']):.12f}"
        )


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else main()
