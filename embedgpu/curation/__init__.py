"""Classifying files of records, for data pipelines."""
