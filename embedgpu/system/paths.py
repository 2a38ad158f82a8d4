"""The type of a path."""

import os

FilePath = str | os.PathLike[str]
