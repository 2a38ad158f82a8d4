"""Planning and running a training job, on any backend."""
