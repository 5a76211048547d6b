"""Translates a StableHLO program to C++, in which one thread runs it for one sample.

The source compiles both as CUDA and for the host. This package knows nothing of what the program
computes, or of how its source is built and launched.
"""

from .graph import Untranslatable
from .kernel import Kernel, translate
from .lowering import stablehlo_of

__all__ = ["Kernel", "Untranslatable", "stablehlo_of", "translate"]
