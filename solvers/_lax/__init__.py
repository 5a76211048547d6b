"""What exists only to suit XLA.

Small arrays packed together, reductions written out, products summed over a batch, the one-kernel
hint, explicit mesh axes, and the sizes that all of these go by.
"""
