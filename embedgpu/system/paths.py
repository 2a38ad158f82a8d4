"""What a user may give as the name of a file."""

import os
import re

FilePath = str | os.PathLike[str]
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def refuse_url(path: FilePath, error: type[Exception]) -> None:
    if _URL.match(os.fspath(path)):
        raise error(
            f"'{path}' is a URL, and embedgpu reads and writes only local files. Object stores are the job of Ray Data "
            "or Spark, for which docs/clusters.md has recipes. Or copy the files here, or mount the store."
        )
