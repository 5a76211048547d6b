"""How a pass is compiled: as a kernel with a thread for each sample, or by XLA."""

import importlib
import operator
from collections.abc import Callable

import equinox as eqx
import jax

from adjoint._gpu.check import Verdict
from adjoint._threads.paths import Job, on_xla
from adjoint._threads.primitive import in_thread
from adjoint._tracing.varying import varying_axes
from adjoint._trees import PyTree

from ._lax.one_kernel import in_one_kernel
from ._lax.tuning import tuning
from ._methods.explicit import Polynomial
from ._problem.problem import Problem

Pass = Callable[..., PyTree]
"""Its first argument is the problem."""


def _largest_array(problem: Problem) -> int:
    return max(problem.norm.state_size, problem.system.field.primal.largest_array)


def _has_own_methods(problem: Problem) -> bool:
    return all(isinstance(x.method, Polynomial) for x in (problem.forward, problem.backward))


def xla_form(problem: Problem) -> Callable[..., PyTree]:
    """A function of `fn, *args` that calls one of its passes, as one kernel if it is small."""
    is_small = _largest_array(problem) <= tuning().one_kernel
    if (
        is_small
        and _has_own_methods(problem)
        and not (problem.settings.batch or problem.settings.dense)
    ):
        return in_one_kernel
    return operator.call


def compiled(
    name: str, one_pass: Pass, problem: Problem, *args: PyTree, summed: PyTree = False
) -> PyTree:
    """`one_pass(problem, *args)`, for one sample. `summed` is as for `in_thread`."""
    job = Job(name, problem.settings.backend == "native", _trial, xla_form(problem))
    if reason := obstacle_to_threads(problem, args):
        return job.alone(one_pass, problem, on_xla(job, reason, args[0]), *args[1:])
    return in_thread(job, one_pass, problem, *args, summed=summed)


def without_threads(problem: Problem, reason: str) -> Problem:
    """The problem, marked as one that XLA runs for this `reason`."""
    job = Job("solve", problem.settings.backend == "native", _trial, operator.call)
    sign = on_xla(job, reason, problem.clock.whole.sign)
    return eqx.tree_at(lambda x: x.start.clock.whole.sign, problem, sign)


def obstacle_to_threads(problem: Problem, args: PyTree = None) -> str | None:
    if problem.settings.backend == "xla":
        return 'backend="xla" was asked for'
    if problem.settings.is_linear:
        return "it is a pulse"
    if (largest := _largest_array(problem)) > tuning().thread:
        return f"its state or field has an array of {largest} entries, of at most {tuning().thread}"
    if not _has_own_methods(problem):
        return "its method is diffrax's"
    if varying_axes((problem, args)) or not jax.sharding.get_abstract_mesh().empty:
        return "it runs on a mesh"
    return None


def _trial() -> Verdict:
    """The check calls `solve`, and runs only when a program is lowered."""
    return importlib.import_module("._self_check", __package__).compare()
