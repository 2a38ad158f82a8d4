"""Files, memory, threads and signals."""
