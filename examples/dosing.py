"""Choose the amounts and times of five oral doses to hold a drug near its target level.

The model is a made-up drug, with a gut and a blood compartment. Run with
`python -m examples.dosing`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

from adjoint import solvers

ABSORPTION, ELIMINATION, VOLUME = 0.8, 0.12, 30.0  # 1/h, 1/h, litres
TARGET, HOURS, DOSES = 5.0, 48.0, 5  # mg/l


def field(t, y, amounts):
    absorbed = ABSORPTION * y["gut"]
    return {
        "gut": -absorbed,
        "blood": absorbed / VOLUME - ELIMINATION * y["blood"],
        "miss": (y["blood"] - TARGET) ** 2 / HOURS,
    }


def swallow(t, y, amounts, i):
    return {**y, "gut": y["gut"] + amounts[i]}


def course(schedule, ts):
    """A schedule is the amounts in units of 100 mg, then the times in units of 10 hours."""
    jumps = solvers.Jumps(10 * schedule[DOSES:], swallow)
    y0 = {"gut": 0.0, "blood": 0.0, "miss": 0.0}
    return solvers.solve(field, y0, ts, 100 * schedule[:DOSES], jumps=jumps).ys


def mean_square_miss(schedule):
    return course(schedule, [0, HOURS])["miss"][-1]


def plot(schedules, path):
    ts = np.linspace(0, HOURS, 500)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(TARGET, color="grey", linestyle=":", label="target")
    for name, schedule in schedules.items():
        axes.plot(ts, course(schedule, ts)["blood"], label=name)
    for amount, time in zip(*np.split(schedule, 2), strict=True):
        axes.annotate(
            f"{100 * amount:.0f} mg",
            (10 * time, 0),
            (10 * time + 1, 1),
            arrowprops={"arrowstyle": "->"},
        )
    axes.set(xlabel="hours", ylabel="level in the blood (mg/l)", ylim=(0, 8))
    axes.set_title("Five doses, optimised in amount and time")
    axes.legend(ncols=3, loc="upper center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return the mean square miss of equal, evenly spaced doses, and of the optimised ones."""
    even = np.append(np.full(DOSES, 1.5), np.arange(DOSES) * HOURS / DOSES / 10)
    bounds = [(0, 5)] * DOSES + [(0, HOURS / 10)] * DOSES
    with jax.enable_x64():
        objective = jax.jit(jax.value_and_grad(mean_square_miss))
        before = float(objective(even)[0])
        result = minimize(objective, even, jac=True, bounds=bounds)
        plot({"equal doses": even, "optimised": result.x}, out / "dosing.png")
    for amount, time in zip(*np.split(result.x, 2), strict=True):
        print(f"{100 * amount:5.0f} mg at {10 * time:4.1f} h")
    print(f"Mean square miss {before:.3f} -> {result.fun:.3f}. Plot: {out / 'dosing.png'}")
    if not result.success:
        sys.exit(f"The optimiser stopped early: {result.message}")
    return before, result.fun


if __name__ == "__main__":
    main()
