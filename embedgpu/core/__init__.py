"""The arrays that a model and a corpus consist of."""
