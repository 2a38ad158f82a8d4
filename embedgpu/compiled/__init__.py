"""Numba support: the compiler decorator and machine-level primitives."""
