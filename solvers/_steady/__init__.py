"""The state that a flow settles in, and its derivative by the implicit function theorem."""
