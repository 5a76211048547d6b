"""Linear and nonlinear equations in the state: Jacobians, their factors, and constraints."""
