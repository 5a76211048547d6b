"""Turns a circuit and its measurements into segments of the engine, and runs them.

There are segments for runs of gates, pulses, exchanges between devices and the expectation of a
Pauli sum. Start reading at `execute`, which checks the input and sweeps them.
"""
