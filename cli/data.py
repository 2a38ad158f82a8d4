"""`embedgpu dataset` and `embedgpu convert`."""

import itertools
import logging
import shlex
from pathlib import Path

from embedgpu.cli.flags import Arguments, UsageError, parse_value
from embedgpu.config.settings import SPECS, make_settings
from embedgpu.console.streams import emit, say
from embedgpu.console.transcript import warn_of_unused
from embedgpu.datasets.catalog import find_dataset
from embedgpu.datasets.columns import parse_names
from embedgpu.datasets.install import NOTES_FILE, install
from embedgpu.datasets.tables import read_rows, separator_named
from embedgpu.datasets.training_lines import LineFormat, LineMaker
from embedgpu.system import atomic

log = logging.getLogger("embedgpu")
_LINES_PER_WRITE = 1000


def _check_flags(arguments: Arguments, command: str) -> None:
    warn_of_unused(arguments.given, {"debug"}, command)
    for flag, value in arguments.options.items():
        if not value:
            raise UsageError(f"-{flag} needs a value.")


def _shell_word(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def run_dataset(arguments: Arguments) -> None:
    _check_flags(arguments, "dataset")
    dataset = find_dataset(arguments.positional[0])
    folder = Path(arguments.options.get("output", dataset.name))
    written = install(dataset, folder, arguments.options.get("archive"))
    train, test, model = (_shell_word(folder / name) for name in ("train.txt", "test.txt", "model"))
    say(
        dataset.title,
        f"Credit: {dataset.credit}",
        f"Terms: {dataset.terms}",
        *(f"Wrote {path}: {examples:,} examples." for path, examples in written.items()),
        f"Wrote {folder / NOTES_FILE}: keep it with the data.",
        "Train and test with:",
        f"  embedgpu train -trainFile {train} -model {model} {dataset.train_flags}",
        f"  embedgpu test -testFile {test} -model {model}",
    )


def _line_format(options: dict[str, str]) -> LineFormat:
    specs = (SPECS["label"], SPECS["file_format"])
    settings = make_settings(
        {spec.name: parse_value(spec, options[spec.flag]) for spec in specs if spec.flag in options}
    )
    return LineFormat(
        text=parse_names("-text", options["text"]),
        labels=parse_names("-labels", options["labels"]) if "labels" in options else (),
        label_separator=separator_named(options["labelSep"]) if "labelSep" in options else None,
        weight=options.get("weight"),
        label_prefix=settings.label,
        label_doc=settings.label_doc,
    )


def run_convert(arguments: Arguments) -> None:
    _check_flags(arguments, "convert")
    table, options = arguments.positional[0], arguments.options
    form, output = _line_format(options), options.get("output", "-")
    if output != "-":
        atomic.check_output(output, ["/dev/stdin" if table == "-" else table])
    separator = separator_named(options["separator"]) if "separator" in options else None
    maker = LineMaker(table, form)
    lines = maker.lines(read_rows(table, form.columns, separator, options.get("encoding")))
    if output != "-":
        atomic.write_files({output: lines})
    else:
        while batch := b"".join(itertools.islice(lines, _LINES_PER_WRITE)):
            emit(batch)
    log.info(maker.summary())
