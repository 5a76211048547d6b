"""A segment that reports a function of the state."""

from .._tracing.closures import Hoisted
from .._trees import PyTree, add_cotangents, pull_back
from .segment import Segment, Wanted


class Observe(Segment):
    """Reports `fn(y, args)` and leaves the state alone. Backward, the cotangent jumps.

    Its parameters are `args` and the arrays that `fn` captured.
    """

    fn: Hoisted
    args: PyTree = None

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        return y, self.fn(y, self.args), None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        flags = wanted.state, wanted.parameters
        jump, self_bar = pull_back(lambda y, s: s.fn(y, s.args), (y_out, self), flags, observed_bar)
        return y_out, add_cotangents(y_out, y_out_bar, jump), self_bar
