"""Runs a small program as one generated kernel, with a thread for each sample of a `vmap`.

It knows nothing of what the program computes.
"""
