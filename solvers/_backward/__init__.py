"""The backward pass: the costate and the parameter integral.

A `BackwardPass` is chosen once for each problem. It is made of a source of the state, and a stepper
that takes the costate back over a smooth piece. `backpropagate` runs it over each piece in turn,
and undoes the jump or event between them.
"""
