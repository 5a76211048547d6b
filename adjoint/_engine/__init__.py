"""The reverse pass that ODEs and circuits share.

A `Segment` is a step with a forward and a backward method. `sweep` runs one and tells JAX to
differentiate it by that backward method. `Chain`, `Scan` and `Checkpointed` build larger segments
from smaller ones.
"""
