"""A layered gradient in a fresh process: on a given number of cores, and with its peak memory."""

import os
import resource
import sys
from collections.abc import Callable
from typing import Any

from .worker import serve


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def prepare(job: dict[str, Any]) -> Callable[[], Any]:
    if "cores" in job:  # before JAX starts, as that sizes its thread pool
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job["cores"]])
    import jax

    from . import contenders, workloads

    jax.config.update("jax_enable_x64", True)
    jax.numpy.zeros(1).block_until_ready()
    at_start = _peak_bytes()
    call = contenders.ours(workloads.layered(job["qubits"], job.get("layers", 6)))

    def work() -> Any:
        value, gradient = call()
        return {"result": [float(value), gradient.tolist()], "bytes": _peak_bytes() - at_start}

    return work


if __name__ == "__main__":
    serve(prepare)
