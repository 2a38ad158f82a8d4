"""Reading files out of a tar or zip archive. Nothing is extracted, so the archive's paths never reach the disk."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import PureWindowsPath  # It takes both kinds of slash.
from typing import IO, cast

from embedgpu.errors import DataError

# zipfile raises RuntimeError for an encrypted member or an unknown compression, and ValueError for a bad offset.
_ARCHIVE_FAILURES = (OSError, EOFError, RuntimeError, ValueError, tarfile.TarError, zipfile.BadZipFile)
_CODEC_FAILURES = (zlib.error, lzma.LZMAError)


def _members(archive: bytes, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    if archive.startswith(b"PK"):
        zipped = zipfile.ZipFile(io.BytesIO(archive))
        files = (member.filename for member in zipped.infolist() if not member.is_dir())
        yield from ((name, zipped.read(path)) for path in files if (name := PureWindowsPath(path).name) in names)
        return
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if member.isfile() and (name := PureWindowsPath(member.name).name) in names:
                yield name, cast(IO[bytes], tar.extractfile(member)).read()
        cast(IO[bytes], tar.fileobj).read()  # The compression's own check of the data comes at its very end.


def read_members(archive: bytes, names: Collection[str]) -> dict[str, bytes]:
    """The content of the files with these base names. An error's message is a clause, for the caller's sentence."""
    if not archive:
        raise DataError("it is empty")
    if archive[:100].lstrip().startswith(b"<"):
        raise DataError("it is a web page, not an archive")
    try:
        members = list(_members(archive, names))
    except (*_ARCHIVE_FAILURES, *_CODEC_FAILURES) as error:
        cause = "the compressed data is cut short" if isinstance(error, EOFError) else str(error)
        raise DataError(f"it is not a whole tar or zip archive ({cause.splitlines()[0].rstrip(':')})") from error
    for name in names:
        if (count := sum(name == found for found, _ in members)) != 1:
            raise DataError(f"it holds {count} files named {name}" if count else f"it holds no file named {name}")
    return dict(members)
