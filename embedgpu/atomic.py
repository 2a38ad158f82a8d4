"""Writing files so that a failure or a kill leaves the previous content whole."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from embedgpu.errors import OutputError
from embedgpu.memory import format_size
from embedgpu.settings import FilePath


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written in place."""
    return (path.exists() and not path.is_file() and not path.is_dir()) or str(path).startswith(
        ("/dev/std", "/dev/fd/")
    )


@contextlib.contextmanager
def _named_failure(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"Cannot write '{path}': {error.strerror or error}.") from error


def _partial_name(target: Path) -> Path:
    return target.with_name(f"{target.name[:40]}.partial-{secrets.token_hex(4)}")


def check_output(path: FilePath, inputs: Iterable[FilePath | None] = ()) -> None:
    """Fail now if writing would fail later, or would replace one of the inputs."""
    with _named_failure(path):
        if _is_stream(Path(path)):
            return
        target = Path(os.path.realpath(path))
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise OSError("it names a folder")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder '{Path(path).parent}'")
        if target.exists():
            if any(other and Path(other).exists() and target.samefile(other) for other in inputs):
                raise OSError("it is also an input, and would be lost")
            if not os.access(target, os.W_OK):
                raise OSError("it is read-only")
        trial = _partial_name(target)
        trial.touch(exist_ok=False)
        trial.unlink()


def check_disk_space(path: FilePath, size: int) -> None:
    with _named_failure(path):
        if not _is_stream(Path(path)) and (free := shutil.disk_usage(Path(os.path.realpath(path)).parent).free) < size:
            raise OSError(f"it needs {format_size(size)} or more, and the disk has {format_size(free)} free")


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file under a temporary name, which takes the place of `path` if the block succeeds."""
    with _named_failure(path):
        if _is_stream(Path(path)):
            with Path(path).open("ab") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = _partial_name(target)
        try:
            with partial.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, partial)
                yield file
                _make_durable(file)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _make_durable(file: IO[bytes]) -> None:
    file.flush()
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        os.fsync(file.fileno())


def write_files(contents: Mapping[FilePath, Iterable[Any]]) -> None:
    """Write each file's pieces. Only when all are on disk does any take its place."""
    with contextlib.ExitStack() as stack:
        for path, pieces in contents.items():
            file = stack.enter_context(replacing(path))
            file.writelines(pieces)
            _make_durable(file)
