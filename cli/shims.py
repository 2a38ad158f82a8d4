"""`embedgpu shims`: executables and a module under StarSpace's names."""

import os
import shlex
import sys
from pathlib import Path

from embedgpu.cli.flags import Arguments
from embedgpu.console.streams import say
from embedgpu.errors import OutputError
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath

_MARK = "Written by `embedgpu shims`."
_TOOLS = ("embed_doc", "query_nn", "query_predict", "print_ngrams")
_MODULE = f'"""{_MARK}"""\n\nfrom embedgpu.starwrap import *  # noqa: F403\n'


def _script(name: str, command: str) -> tuple[str, str]:
    # -P keeps the working folder off the module path, where a user's own numpy.py would be found first.
    if os.name == "nt":
        return f"{name}.cmd", f'@rem {_MARK}\r\n@"{sys.executable}" -P -m embedgpu {command}%*\r\n'
    return name, f'#!/bin/sh\n# {_MARK}\nexec {shlex.quote(sys.executable)} -P -m embedgpu {command}"$@"\n'


def run_shims(arguments: Arguments) -> None:
    folder = Path(arguments.positional[0])
    scripts = dict([_script("starspace", ""), *(_script(tool, f"{tool} ") for tool in _TOOLS)])
    texts = scripts | {"starwrap.py": _MODULE}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot create the folder '{folder}': {error.strerror}.") from error
    for path in (folder / name for name in texts):
        atomic.check_output(path)
        if path.exists() and _MARK.encode() not in path.read_bytes()[:100]:
            raise OutputError(f"'{path}' exists and is not a shim. Move it away, or choose another folder.")
    contents: dict[FilePath, list[bytes]] = {folder / name: [os.fsencode(text)] for name, text in texts.items()}
    atomic.write_files(contents)
    for name in scripts:
        mode = (folder / name).stat().st_mode
        (folder / name).chmod(mode | (mode & 0o444) >> 2)
    say(f"Wrote {', '.join(texts)} to {folder}.", "Put the folder first on PATH, and on PYTHONPATH for starwrap.")
