"""The `embedgpu` command: argument parsing and printing."""
