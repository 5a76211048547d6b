"""Builds a kernel for the user's own card at first use, checks it there, and caches both.

It knows nothing of what a kernel computes.
"""
