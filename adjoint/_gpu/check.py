"""Runs a kernel's check against XLA in a process of its own, and caches the verdict.

A fault on a card ends all later work in the process that caused it, so the user's process does not
run a kernel that has not passed. `python -m adjoint._gpu.check` is the other process.
"""

import faulthandler
import importlib.metadata
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from .cache import cached
from .cards import Card

_MOST_SECONDS = 300.0
# A crash, a hang or a lost race may be the doing of another job on the card.
_RETRY_SECONDS = 24 * 3600
_TIMED_ROUNDS = 5
_OUT_OF_MEMORY = "resource_exhausted", "out of memory", "out_of_memory"
# Settings that would have the other process take most of the card, or look for another one.
_NOT_INHERITED = (
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "JAX_CUDA_VISIBLE_DEVICES",
    "JAX_DEFAULT_DEVICE",
    "JAX_PLATFORM_NAME",
)


class Verdict(NamedTuple):
    agrees: bool | None
    """With XLA. `None` if the check crashed or hung."""
    fault: str = ""
    kernel_seconds: float | None = None
    xla_seconds: float | None = None

    @property
    def faster(self) -> bool:
        return bool(self.agrees) and (self.kernel_seconds or 0) < (self.xla_seconds or 0)

    @property
    def is_final(self) -> bool:
        """If not, the check is run again after a day."""
        return self.agrees is False or self.faster

    def __str__(self) -> str:
        """What the kernel did."""
        if not (self.agrees and self.kernel_seconds and self.xla_seconds):
            return f"failed its check: {self.fault}"
        return (
            f"agreed with XLA, and took {1e3 * self.kernel_seconds:.3g} ms where XLA took "
            f"{1e3 * self.xla_seconds:.3g} ms"
        )


class CardBusy(RuntimeError):
    """The check could not start on the card, or had no memory. That says nothing of the kernel."""


Trial = Callable[[], Verdict]
"""Loads a kernel and compares it with XLA. It is pickled, so it must be importable."""


def verdict_on(
    card: Card, selector: str, platform: str, name: str, key: object, trial: Trial
) -> Verdict:
    """`key` identifies the build and its trial. `selector` is a `CUDA_VISIBLE_DEVICES`."""

    def make(file: Path) -> None:
        verdict = run_apart(trial, platform, selector, file.parent)
        file.write_text(json.dumps({"time": time.time(), **verdict._asdict()}))

    def load(file: Path) -> Verdict | None:
        fields = json.loads(file.read_text())
        age, verdict = time.time() - fields.pop("time"), Verdict(**fields)
        return verdict if verdict.is_final or abs(age) < _RETRY_SECONDS else None

    versions = [importlib.metadata.version(package) for package in ("jax", "jaxlib")]
    task = f"checking its kernel for {name} against XLA on the {card.name}"
    verdict = cached(f"{name}.json", (key, card, versions), task, make, load)
    assert verdict is not None
    return verdict


def run_apart(trial: Trial, platform: str, selector: str, scratch: Path) -> Verdict:
    settings = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    settings |= {
        "CUDA_VISIBLE_DEVICES": selector,
        "JAX_PLATFORMS": platform,
        # The user's process has already taken three quarters of the card.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    answer = scratch / "answer"
    try:
        # Not by multiprocessing, which would run the user's script again.
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, answer, str(2 * _MOST_SECONDS)],
            input=pickle.dumps(trial),
            env=settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Verdict(None, f"it did not end in {_MOST_SECONDS:.0f} s")
    if answer.exists() and (text := answer.read_text()):
        return Verdict(*json.loads(text))
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    cause = f"it ended with status {done.returncode}" + "".join(
        f" ({line[:500]})" for line in lines[-1:]
    )
    if not answer.exists():
        raise CardBusy(cause)
    return Verdict(None, cause)


def best_times(*calls: Callable[[], object]) -> list[float]:
    """Of calls that are already compiled. They take turns, so another job slows them alike."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    rounds = [list(map(seconds, calls)) for _ in range(_TIMED_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _answer(answer: Path, most_seconds: float) -> None:
    """The file exists from when the card is known to work, and is empty until the verdict."""
    faulthandler.dump_traceback_later(most_seconds, exit=True)  # in case the parent is killed
    trial = pickle.load(sys.stdin.buffer)
    jax.device_put(0.0).block_until_ready()
    answer.touch()
    try:
        answer.write_text(json.dumps(trial()))
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        if isinstance(error, MemoryError) or any(sign in cause.lower() for sign in _OUT_OF_MEMORY):
            answer.unlink()
        print(cause, file=sys.stderr, flush=True)
    os._exit(1 - answer.exists())  # after a fault, JAX's own shutdown could hang or bury the cause


if __name__ == "__main__":
    _answer(Path(sys.argv[1]), float(sys.argv[2]))
