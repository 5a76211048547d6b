"""The C++ kernel for CPUs, and the Python that plans for it and calls it."""
