"""What the readers of Parquet files share."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from embedgpu.text.decoding import named_failure


def holds_parquet(path: str) -> bool:
    if not Path(path).is_file():
        return False
    with named_failure(path), Path(path).open("rb") as file:
        return file.read(5) in (b"PAR1\x15", b"PAR1\x19")


@contextlib.contextmanager
def named_damage(path: str) -> Iterator[None]:
    """Like `named_failure`, once pyarrow has been imported to read the file."""
    with named_failure(path):
        try:
            yield
        except sys.modules["pyarrow"].ArrowInvalid as error:
            raise OSError(str(error).rstrip(".")) from error
