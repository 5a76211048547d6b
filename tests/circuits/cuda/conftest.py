import os
import shutil
import sys

import jax
import pytest

from benchmarks import cuda_kernel


@pytest.fixture(scope="module")
def emulation(tmp_path_factory):
    """Its library. One cache serves the whole run, so all workers share one build."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs GNU/Linux")
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        yield cuda_kernel.load_emulation()
