"""The interface that every back end implements, with defaults in plain JAX for optional parts."""
