"""What the process of a check may do. This imports little, since that process imports it."""

import os
import signal
import time

from adjoint._gpu.check import Verdict


def report_settings():
    names = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_CLIENT_MEM_FRACTION", "CUDA_VISIBLE_DEVICES"
    return Verdict(True, f"{os.getpid()} {[os.environ.get(name) for name in names]}", 1.0, 2.0)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(600)


def fail(message):
    raise RuntimeError(message)
