"""Work on files of records: `classify` labels or filters them, `embed` gives them vectors, `convert` makes lines."""
