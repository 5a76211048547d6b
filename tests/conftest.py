"""Settings for every test: float64 is available, property tests are seeded, and XLA compiles fast.

Most tests spend their time compiling a program that then runs once. XLA's older code generator,
with LLVM's optimisations off, compiles a solve in a quarter of the time. `pytest --optimised`
compiles as users do, and CI runs the tests that are marked `optimised` in that way.
"""

import gc
import os
import shutil
import tempfile

# Before NumPy loads. The workers keep every core busy, and BLAS's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing makes millions of objects, and the default scans them all too often.
gc.set_threshold(50_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

PROGRAMS_KEPT = 500


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile with XLA's defaults, as users do"
    )


def _uses_older_generator(config):
    # XLA aborts on a flag that it has dropped.
    return not config.getoption("--optimised") and jax.__version_info__ < (0, 11)


def pytest_configure(config):
    # Generated kernels stay out of the user's cache. The workers inherit this folder.
    if not hasattr(config, "workerinput"):
        os.environ["XDG_CACHE_HOME"] = folder = tempfile.mkdtemp(prefix="adjoint-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if _uses_older_generator(config):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"


def pytest_collection_finish():
    """The imported libraries live until the end, so the garbage collector need not scan them."""
    gc.freeze()


def pytest_runtest_setup(item):
    optimised = item.config.getoption("--optimised") or item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not optimised)
    # For the processes that the test starts.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not optimised)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs(pytestconfig):
    """Modules share compiled programs, but too many of them exhaust the process's memory maps.

    The older generator takes a few maps for each program, and the default a few for each kernel.
    """
    yield
    programs = len(jax.devices()[0].client.live_executables())
    if programs > PROGRAMS_KEPT or not _uses_older_generator(pytestconfig):
        jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA is asked to compile a program."""
    seen = []

    def note(event, duration, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
