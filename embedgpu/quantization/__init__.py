"""Making a classifier small."""
