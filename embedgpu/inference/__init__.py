"""Pickles of version 0.2 name a module of this package."""
