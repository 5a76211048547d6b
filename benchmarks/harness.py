"""Timing contenders in turn, and the rows of the results table."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass
class Row:
    """One measured figure beside its target."""

    workload: str
    figure: float
    unit: str
    """`"x"` for a speed ratio, which is plotted."""
    target: float | None = None
    at_most: bool = False
    """Whether the target is an upper limit."""
    detail: str = ""

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def in_float64(
    benchmarks: Mapping[str, Callable[[], list[Row]]], names: Iterable[str]
) -> list[Row]:
    with jax.enable_x64(True):
        return [row for name in names for row in benchmarks[name]()]


def time_once(fn: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds until the result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    return time.perf_counter() - start, result


def time_in_turn(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 5, seconds_a_turn: float = 0.2
) -> dict[str, float]:
    """Each contender's median seconds a call. They must already have been called once.

    They take turns, so that a change in the machine's speed falls on all alike. A turn is as many
    calls as fit in `seconds_a_turn`, after a pause in which other libraries' threads stop spinning.
    """
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, fn in contenders.items():
            time.sleep(0.05)
            calls = [time_once(fn)[0]]
            while sum(calls) < seconds_a_turn:
                calls.append(time_once(fn)[0])
            turns[name].append(statistics.median(calls))
    return {name: statistics.median(times) for name, times in turns.items()}


def check_agreement(name: str, found: Any, expected: Any, tolerance: float) -> float:
    """The error, relative to the largest entry. A contender that differs is not to be timed."""
    found, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (found, expected)
    )
    error = np.max(abs(found - expected)) / np.max(abs(expected))
    if not error <= tolerance:
        raise AssertionError(f"{name} differs by {error:.2g}, which is more than {tolerance:.2g}.")
    return float(error)


def show_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def table(rows: Iterable[Row]) -> str:
    """The rows as Markdown."""
    lines = ["| Workload | Measured | Target | Met | Detail |", "|---|---|---|---|---|"]
    for row in rows:
        unit = row.unit if row.unit == "x" else f" {row.unit}"
        target = (
            "" if row.target is None else f"{'≤' if row.at_most else '≥'} {row.target:.3g}{unit}"
        )
        met = {None: "", True: "yes", False: "**no**"}[row.met]
        lines.append(
            f"| {row.workload} | {row.figure:.3g}{unit} | {target} | {met} | {row.detail} |"
        )
    return "\n".join(lines)
