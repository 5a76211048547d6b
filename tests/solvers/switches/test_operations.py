"""The world is closed: no primitive of the installed JAX is taken to be smooth by default."""

import subprocess
import sys

from adjoint.solvers._switches.operations import CLASSES, Smoothness, smoothness_of
from adjoint.solvers._switches.search import RULES

LIST_PRIMITIVES = """
import gc, jax.ad_checkpoint, jax.ffi, jax.scipy.linalg, jax.scipy.special
from jax.extend.core import Primitive
print(*{x.name for x in gc.get_objects() if issubclass(type(x), Primitive)})
"""


def test_every_primitive_of_jax_is_classed():
    # A new process, so that it holds JAX's own and no other library's.
    names = set(subprocess.check_output([sys.executable, "-c", LIST_PRIMITIVES], text=True).split())
    assert {"add", "tanh", "sort"} <= names
    assert sorted(names - CLASSES.keys()) == []


def test_every_primitive_that_switches_has_a_rule():
    switching = {name for name, kind in CLASSES.items() if kind == Smoothness.SWITCH}
    assert switching <= RULES.keys()


def test_an_unknown_primitive_is_opaque():
    assert smoothness_of("of_another_library") == Smoothness.OPAQUE
