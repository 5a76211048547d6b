"""What a field's jaxpr shows: its switches, and its nonlinear functions.

`flatten` turns the jaxpr into a `Graph`, `operations` classes each primitive, `rules` and `orders`
know those that switch, and `search` finds the switches that depend on the time or the state. A
switch cuts the range of its argument into cells. `Field` evaluates the field with each switch
locked in one cell, where it is smooth, and `boundary` gives the term for moving to the next cell.
"""
