"""Events and switches: the places where the solution crosses a surface `g(t, y) = 0`.

An event's `g` is its condition, and a switch's is its margin. `Surfaces` is the one protocol by
which both are located, crossed and undone, and `take_step` is a forward step that does so.
"""
