"""The kernels that samebits can measure: torch's, other libraries', its own, and a user's."""
