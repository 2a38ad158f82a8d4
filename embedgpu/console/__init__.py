"""What StarSpace prints, shared by the commands and `starwrap`."""
