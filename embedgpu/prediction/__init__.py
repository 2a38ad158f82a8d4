"""From inputs to vectors and to the best candidates."""
