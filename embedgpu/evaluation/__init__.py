"""Testing a model on examples with known answers."""
