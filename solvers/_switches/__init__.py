"""The switches in a field: comparisons, signs, roundings and table searches.

`graph` flattens the field's jaxpr, `rules` knows each switching operation, and `search` finds those
that depend on the time or the state. A switch cuts the range of its argument into cells. `Field`
evaluates the field with each switch locked in one cell, where it is smooth, and `boundary` gives
the boundary term of moving to the next cell.
"""
