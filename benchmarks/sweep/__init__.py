"""Many drawn settings, each beside the score that StarSpace or fastText reached with it."""
