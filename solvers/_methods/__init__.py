"""How one step is taken, and how long it is.

Tableaux, the explicit stepper that reads them, the Rosenbrock method with its linear solves,
diffrax's solvers, step control, and `stepping`, which tries a step and accepts or rejects it.
"""
