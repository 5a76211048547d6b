"""`python -m benchmarks.gpu` builds the CUDA kernel, then checks and times both halves on a card.

It runs from a checkout that has the dependencies of `.[cuda]`, and times whatever other peers are
installed. Each step has a process of its own, so a crash or a hang costs only that step. On a CPU,
the host emulation of the kernel stands in for a card.
"""

import argparse
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence

# The steps, and peers with their own allocators, share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

from . import gpu_steps
from .gpu_steps import SELF_CHECK, STEPS, Setting
from .harness import time_in_turn, time_once

_MOST_STEP_SECONDS, _LEAST_STEP_SECONDS = 180, 10


def copy_bandwidth(small: bool) -> float:
    """Bytes read and written in a second."""
    vector = jnp.ones(2**22 if small else 2**28, jnp.float32)
    copy = functools.partial(jax.jit(jnp.negative), vector)
    time_once(copy)
    return 2 * vector.nbytes / time_in_turn({"copy": copy})["copy"]


def run_apart(step: Callable[[], object], seconds: float) -> str | None:
    """What went wrong, if anything did."""
    process = multiprocessing.get_context("spawn").Process(target=step)
    process.start()
    process.join(seconds)
    if process.is_alive():
        process.kill()
        process.join()
        return f"stopped after {seconds:.0f} s"
    return f"ended with status {process.exitcode}" if process.exitcode else None


def run_steps(names: Sequence[str], setting: Setting, deadline: float) -> list[str]:
    """Prints the table, and returns the failures."""
    print(gpu_steps.HEADER, flush=True)
    failures, left_out = [], []
    for name in names:
        left = deadline - time.monotonic()
        if left < _LEAST_STEP_SECONDS:
            left_out.append(name)
            continue
        # The check has a limit of its own.
        seconds = left if name == SELF_CHECK else min(left, _MOST_STEP_SECONDS)
        fault = run_apart(functools.partial(gpu_steps.run, name, setting, seconds), seconds)
        if fault and time.monotonic() >= deadline:
            left_out.append(name)
        elif fault:
            failures.append(f"{name} {fault}.")
            # A fault on the card would end the other contenders' calls too.
            setting = setting._replace(kernel=setting.kernel and name != SELF_CHECK)
    if left_out:
        print("\nNo time was left for:", *left_out)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"by default: {' '.join(STEPS)}")
    parser.add_argument("--seconds", type=float, default=560, help="the limit for all of it")
    parser.add_argument("--small", action="store_true", help="small sizes, which suit a CPU")
    options = parser.parse_args()
    deadline, on_cpu = time.monotonic() + options.seconds, jax.default_backend() == "cpu"
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"There is no step {unknown[0]!r}. The steps are {', '.join(STEPS)}.")
    if on_cpu and not options.small:
        parser.error('JAX finds no GPU. Run pip install ".[cuda]", or pass --small.')
    setting = Setting(options.small, True, on_cpu, copy_bandwidth(options.small))
    print(
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, "
        f"copy bandwidth {setting.bandwidth / 1e9:.0f} GB/s\n"
    )
    failures = run_steps(options.steps or list(STEPS), setting, deadline)
    if failures:
        raise SystemExit("\n".join(["", *failures]))


if __name__ == "__main__":
    main()
