"""What a back end must do, and the forms in plain JAX of what it may leave out."""
