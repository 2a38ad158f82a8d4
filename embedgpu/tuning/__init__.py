"""Searching for the settings that give the best model."""
