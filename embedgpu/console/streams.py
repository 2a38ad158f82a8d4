"""The two output streams. Stdout keeps StarSpace's lines; everything new goes to stderr."""

import contextlib
import logging
import os
import sys
import threading

from embedgpu.errors import OutputError

_SILENCED = threading.Event()


def discard_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def emit(data: bytes | memoryview) -> None:
    """Write results to stdout, as bytes and at once."""
    if not hasattr(sys.stdout, "buffer"):  # A notebook.
        print(str(data, errors="replace"), end="", flush=True)
        return
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_stdout()
        raise OutputError(f"Cannot write to standard output: {error.strerror}.") from error


def _clear_of_progress_bar() -> contextlib.AbstractContextManager[None]:
    tqdm = sys.modules.get("tqdm")
    return tqdm.tqdm.external_write_mode(file=sys.stderr) if tqdm and sys.stderr.isatty() else contextlib.nullcontext()


def status_on_stderr(wanted: bool) -> contextlib.AbstractContextManager[object]:
    """For when stdout must hold nothing but a result."""
    return contextlib.redirect_stdout(sys.stderr) if wanted else contextlib.nullcontext()


def silence() -> None:
    """Leave status lines and errors to the leader of a distributed run. The log still passes."""
    _SILENCED.set()


def say(*lines: str) -> None:
    """Print status lines. A reader that has gone away must not cost the user a training run."""
    if _SILENCED.is_set():
        return
    try:
        with _clear_of_progress_bar():
            emit("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    except BrokenPipeError:
        discard_stdout()


def remark(line: str) -> None:
    if not _SILENCED.is_set():
        _to_stderr(line)


def _to_stderr(line: str) -> None:
    with contextlib.suppress(OSError), _clear_of_progress_bar():
        print(line, file=sys.stderr, flush=True)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning: " if record.levelno >= logging.WARNING else ""
        _to_stderr(f"embedgpu: {kind}{record.getMessage()}")


_HANDLER = _Remarks()


def show_log(verbose: bool = False, debug: bool = False, quiet: bool = False) -> None:
    log = logging.getLogger("embedgpu")
    log.addHandler(_HANDLER)
    log.setLevel(logging.DEBUG if debug else logging.WARNING if quiet else logging.INFO)
    logging.getLogger("embedgpu.timing").setLevel(logging.DEBUG if verbose or debug else logging.INFO)
