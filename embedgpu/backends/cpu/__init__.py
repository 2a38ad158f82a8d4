"""Training and ranking with Numba, on threads."""
