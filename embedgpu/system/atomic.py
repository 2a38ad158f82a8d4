"""Writing files so that a failure or a kill leaves the previous content whole."""

import contextlib
import io
import itertools
import os
import secrets
import shutil
import stat
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import IO, Any

from embedgpu.errors import OutputError, SettingsError
from embedgpu.system.hub import files_of_model
from embedgpu.system.memory import format_size
from embedgpu.system.paths import FilePath, refuse_url

STDOUT, STDERR = 1, 2
_SENT_AT_ONCE = 1 << 23
_DESCRIPTOR_NAMES = ("/dev/std", "/dev/fd/", "/proc/self/fd/")


def is_device(path: FilePath) -> bool:
    """Whether it is like /dev/null or /dev/stdout, so that no file belongs beside it."""
    return str(Path(path)).startswith(_DESCRIPTOR_NAMES) or Path(path).is_char_device() or Path(path).is_block_device()


def is_stream(path: FilePath) -> bool:
    """Whether it is a pipe or a device, which is written in place and from start to end."""
    return is_device(path) or Path(path).is_fifo() or Path(path).is_socket()


def leads_to(descriptor: int, path: FilePath) -> bool:
    """Whether both fill the same file or pipe. A terminal and /dev/null keep nothing, and do not count."""
    try:
        status = os.fstat(descriptor)
        return os.path.samestat(status, Path(path).stat()) and not stat.S_ISCHR(status.st_mode)
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def named_failure(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"Cannot write '{path}': {error.strerror or error}.") from error


def _partial_name(target: Path, is_hidden: bool = False) -> Path:
    dot = "." if is_hidden else ""
    return target.with_name(f"{dot}{target.name[:40]}.partial-{secrets.token_hex(4)}")


def _identity(file: FilePath | IO[Any]) -> tuple[int, int] | None:
    """What all the names of one regular file share, and its open streams too. Nothing else has content to lose."""
    try:
        status = os.stat(file if isinstance(file, str | os.PathLike) else file.fileno())  # noqa: PTH116
    except (AttributeError, OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def check_distinct(outputs: Iterable[FilePath | None], inputs: Iterable[FilePath | None] = ()) -> None:
    """Fail if an output is one of the inputs or another output, under any name. An input `-` is standard input.

    The folder of a model stands for its files.
    """
    read: set[tuple[int, int]] = set()
    for path in filter(None, inputs):
        identity = _identity(sys.stdin if path == "-" else path)
        read.update([identity] if identity else filter(None, map(_identity, files_of_model(path))))
    written: dict[object, FilePath] = {}
    for path in filter(None, outputs):
        with named_failure(path):
            identity = _identity(path)
            if identity in read:
                raise OSError("it is also an input, and would be lost")
            if (not identity or os.fspath(path).startswith(_DESCRIPTOR_NAMES)) and is_stream(path):
                continue
            place = identity or os.path.realpath(path)
            if place in written:
                raise OSError(f"another output goes to '{written[place]}', and one would replace the other")
            written[place] = path


def check_stdout(inputs: Iterable[FilePath | None]) -> None:
    """Fail if the shell has sent standard output to one of the inputs, as `>> input` does."""
    written = _identity(sys.stdout)
    for path in inputs if written else ():
        if path and _identity(sys.stdin if path == "-" else path) == written:
            raise OutputError(f"Standard output goes to '{path}', which is also an input. Send it to another file.")


def _check_writable(path: FilePath) -> None:
    refuse_url(path, OutputError)
    with named_failure(path):
        if is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise OSError("it names a folder")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder '{Path(path).parent}'")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError("it is read-only")
        trial = _partial_name(target)
        trial.touch(exist_ok=False)
        trial.unlink()


def check_outputs(outputs: Iterable[FilePath | None], inputs: Iterable[FilePath | None] = ()) -> None:
    """Fail now if writing would fail later, or would replace one of the inputs or another of the outputs."""
    paths = list(filter(None, outputs))
    check_distinct(paths, inputs)
    for path in paths:
        _check_writable(path)


def check_outside(outputs: Iterable[FilePath | None], folder: FilePath) -> None:
    """For a folder of shards, in which the next run would take a result for one more of them."""
    for output in filter(None, outputs):
        if Path(output).resolve().is_relative_to(Path(folder).resolve()):
            raise SettingsError(f"'{output}' lies in the folder '{folder}', which the next run would read it from.")


def check_output(path: FilePath, inputs: Iterable[FilePath | None] = ()) -> None:
    """`check_outputs` for a single file."""
    check_outputs([path], inputs)


def make_folder(path: FilePath) -> None:
    refuse_url(path, OutputError)
    with named_failure(path):
        Path(path).mkdir(parents=True, exist_ok=True)


def touch(path: FilePath) -> None:
    with named_failure(path):
        Path(path).touch()


def refuse_stream(path: FilePath, reason: str) -> None:
    """For an output that must be an ordinary file."""
    with named_failure(path):
        if is_stream(path):
            raise OSError(f"{reason}, so it cannot be a pipe or a device")


def check_disk_space(sizes: Mapping[FilePath, int]) -> None:
    """Fail now unless the disks can take files of these sizes, all at once."""
    needed: Counter[int] = Counter()
    for path, size in sizes.items():
        with named_failure(path):
            if is_stream(path):
                continue
            folder = Path(os.path.realpath(path)).parent
            needed[disk := folder.stat().st_dev] += size
            if (free := shutil.disk_usage(folder).free) < needed[disk]:
                raise OSError(
                    f"the run needs {format_size(needed[disk])} or more, and the disk has {format_size(free)} free"
                )


def _open_stream(path: FilePath) -> IO[bytes]:
    if leads_to(STDOUT, path):  # Opened anew, a file would not share its position with the shell's later commands.
        return open(path, "wb", opener=lambda *_: os.dup(STDOUT))
    return Path(path).open("ab")


class _StreamedFile(io.FileIO):
    """The disk gets what is written at once, so that the final wait for it is short. Little stays in the cache."""

    _unsent = 0

    def write(self, content: Any) -> int:
        size = super().write(content)
        self._unsent += size
        if self._unsent >= _SENT_AT_ONCE and hasattr(os, "posix_fadvise"):
            self._unsent = 0
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Linux starts writing, and does not wait.
        return size


class _Batch:
    """Files under temporary names, which take their places together if the `with` block succeeds."""

    def __init__(self, expendable: bool = False) -> None:
        self._expendable = expendable
        self._paths: dict[Path, FilePath] = {}  # By temporary name.

    @contextlib.contextmanager
    def open(
        self, path: FilePath, is_urgent: bool = False, is_hidden: bool = False, is_streamed: bool = False
    ) -> Iterator[IO[bytes]]:
        """An urgent file waits for the disk only if it replaces another, which a power failure must not take away."""
        with named_failure(path):
            if is_stream(path):
                with _open_stream(path) as stream:
                    yield stream
                return
            target = Path(os.path.realpath(path))
            self._paths[partial := _partial_name(target, is_hidden)] = path
            with io.BufferedRandom(_StreamedFile(partial, "x+")) if is_streamed else partial.open("x+b") as file:
                if target.is_file():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                if target.exists() or not is_urgent:
                    os.fsync(file.fileno())

    def __enter__(self) -> "_Batch":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self._take_places()
        finally:
            for partial in self._paths:
                partial.unlink(missing_ok=True)

    def _take_places(self) -> None:
        """The system may refuse: Windows for a file that is mapped, Linux for one that is mounted into a container."""
        refusals = []
        for partial, path in list(self._paths.items()):
            try:
                partial.replace(os.path.realpath(path))
            except OSError as error:
                refusals.append(f"Cannot replace '{path}': {error.strerror}.")
                if partial.exists() and not self._expendable:
                    del self._paths[partial]
                    refusals.append(f"The new file is whole, and is kept as '{partial}'.")
        if refusals:
            raise OutputError(" ".join(refusals))


@contextlib.contextmanager
def replacing(path: FilePath, is_hidden: bool = False, is_streamed: bool = False) -> Iterator[IO[bytes]]:
    """A file under a temporary name, which takes the place of `path` if the block succeeds.

    If that name `is_hidden`, a program that reads the whole folder passes over what a kill leaves behind. A file
    that `is_streamed` goes to the disk while it is written.
    """
    with _Batch() as batch, batch.open(path, is_hidden=is_hidden, is_streamed=is_streamed) as file:
        yield file


def write_files(contents: Mapping[FilePath, Iterable[Any]], expendable: bool = False) -> None:
    """Write each file's parts. Only when all are on disk does any take its place.

    One that cannot take its place is kept under its temporary name, unless it is `expendable`.
    """
    check_distinct(contents)
    with _Batch(expendable) as batch:
        for path, parts in contents.items():
            with batch.open(path) as file:
                file.writelines(parts)


def write_large_files(contents: Mapping[FilePath, Iterable[Any]]) -> None:
    """Like `write_files`, but all at once, each on a thread of its own."""
    if any(map(is_stream, contents)):  # A thread that waits for a reader could not be stopped.
        return write_files(contents)
    check_distinct(contents)
    is_abandoned = False

    def write(path: FilePath) -> None:
        with batch.open(path, is_urgent=True) as file:
            file.writelines(itertools.takewhile(lambda _: not is_abandoned, contents[path]))

    with _Batch() as batch, ThreadPoolExecutor() as pool:
        try:
            for writer in as_completed([pool.submit(write, path) for path in contents]):
                writer.result()
        finally:
            is_abandoned = True
