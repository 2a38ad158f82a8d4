"""From bytes to a dictionary and a corpus."""
