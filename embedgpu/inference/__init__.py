"""Asking a model: vectors, predictions and tests."""
