"""Reading files out of a tar or zip archive. Nothing is extracted, so the archive's paths never reach the disk."""

import io
import tarfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from embedgpu.errors import DataError
from embedgpu.text.source import READ_FAILURES, decompressed, describe_failure

# zipfile raises RuntimeError for an encrypted member or an unknown compression, and ValueError for a bad offset.
_ARCHIVE_FAILURES = (*READ_FAILURES, tarfile.TarError, zipfile.BadZipFile, RuntimeError, ValueError)


def _base_name(path: str) -> str:
    return PurePosixPath(path.replace("\\", "/")).name


def _zip_members(archive: bytes, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        for member in opened.infolist():
            if not member.is_dir() and (name := _base_name(member.filename)) in names:
                yield name, opened.read(member)


def _tar_members(archive: bytes, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    content = decompressed(io.BufferedReader(io.BytesIO(archive)))
    with tarfile.open(fileobj=content, mode="r|") as opened:
        for member in opened:
            if member.isfile() and (name := _base_name(member.name)) in names and (file := opened.extractfile(member)):
                yield name, file.read()
    while content.read(1 << 20):  # The compression's own check of the data comes at its very end.
        pass


def read_members(archive: bytes, names: Collection[str]) -> dict[str, bytes]:
    """The content of the files with these base names. An error's message is a clause, for the caller's sentence."""
    if not archive:
        raise DataError("it is empty")
    if archive[:100].lstrip().startswith(b"<"):
        raise DataError("it is a web page, not an archive")
    try:
        members = list((_zip_members if archive.startswith(b"PK") else _tar_members)(archive, names))
    except _ARCHIVE_FAILURES as error:
        raise DataError(f"it is not a whole tar or zip archive ({describe_failure(error)})") from error
    for name in names:
        if (count := sum(name == found for found, _ in members)) != 1:
            raise DataError(f"it holds {count} files named {name}" if count else f"it holds no file named {name}")
    return dict(members)
