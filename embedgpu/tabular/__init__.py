"""The one reader of tables. A file, a pipe or a data frame becomes columns, in batches of bounded size.

Start at `opening.open_table`. The modules `opening`, `layout`, `names` and `cells` do not import pyarrow.
"""
