"""`python -m benchmarks.gpu` reports what goes wrong, and goes on.

tests/circuits/cuda/test_first_use.py runs the command itself.
"""

import functools
import os
import time

import numpy as np
import pytest

from benchmarks import gpu, gpu_steps

SETTING = gpu_steps.Setting(small=True, kernel=True, emulation=False, bandwidth=1e9)


def right():
    time.sleep(0.05)  # or the timing would repeat it very often
    return 1.0


def out_of_memory():
    raise RuntimeError("RESOURCE_EXHAUSTED")


@pytest.mark.parametrize(
    ("name", "call", "said", "failed"),
    [
        ("adjoint, kernel", lambda: 1.1, "differs by 0.1", True),
        ("adjoint, kernel", lambda: np.nan, "differs by nan", True),
        ("adjoint, kernel", out_of_memory, "RESOURCE_EXHAUSTED", False),
        ("a peer", lambda: 1.1, "differs by 0.1", False),
    ],
)
def test_a_contender_that_is_wrong_is_not_timed(capsys, name, call, said, failed):
    bench = gpu_steps.Bench(SETTING, seconds=1e6)
    bench.compare("work", {name: call, "adjoint, XLA": right}, 1e-3, expected=1.0)
    refused, timed = capsys.readouterr().out.splitlines()
    assert said in refused
    assert " ms |" not in refused
    assert " ms |" in timed
    assert bench.failed == failed


def test_a_crash_or_a_hang_costs_only_its_step():
    assert gpu.run_apart(os.getpid, 60) is None
    assert gpu.run_apart(functools.partial(os._exit, 3), 60) == "ended with status 3"
    assert "stopped" in gpu.run_apart(functools.partial(time.sleep, 600), 0.1)


def test_a_kernel_that_fails_its_check_is_left_out_of_later_steps(monkeypatch):
    settings = []

    def run_apart(step, _):
        name, setting, _ = step.args
        settings.append(setting.kernel)
        return "crashed" if name == gpu_steps.SELF_CHECK else None

    monkeypatch.setattr(gpu, "run_apart", run_apart)
    failures = gpu.run_steps(list(gpu_steps.STEPS)[:2], SETTING, time.monotonic() + 1e6)
    assert (failures, settings) == (["self-check crashed."], [True, False])
