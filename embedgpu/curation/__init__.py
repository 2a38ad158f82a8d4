"""Work on files of records: `classify` labels or filters them, and `convert` makes training lines of them."""
