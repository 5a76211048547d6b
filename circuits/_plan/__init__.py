"""Decides the order and grouping in which a back end applies a circuit's gates.

Each gate becomes a few blocks: small matrices on particular bits of the state's index. Blocks are
grouped into stages, each of which touches few enough bits to work in a cache. `light_cone` keeps
the state small at the start of a circuit, and `shards` splits a plan over devices.
"""
