"""Steps of a fixed size, for ODEs and SDEs, and the exact derivative of what they return."""
