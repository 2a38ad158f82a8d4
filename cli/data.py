"""`embedgpu dataset` and `embedgpu convert`."""

import itertools
import logging
import shlex
from pathlib import Path

from embedgpu.cli.commands import ConvertFlags, DatasetFlags
from embedgpu.cli.flags import Arguments
from embedgpu.console.streams import emit, say
from embedgpu.datasets.catalog import find_dataset
from embedgpu.datasets.columns import parse_names
from embedgpu.datasets.install import NOTES_FILE, install
from embedgpu.datasets.tables import read_rows, separator_named
from embedgpu.datasets.training_lines import LineFormat, LineMaker
from embedgpu.system import atomic

log = logging.getLogger("embedgpu")
_LINES_PER_WRITE = 1000


def _shell_word(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def run_dataset(arguments: Arguments[DatasetFlags]) -> None:
    dataset = find_dataset(arguments.positional[0])
    folder = Path(arguments.own.output or dataset.name)
    written = install(dataset, folder, arguments.own.archive or None)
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


def run_convert(arguments: Arguments[ConvertFlags]) -> None:
    table, own = arguments.positional[0], arguments.own
    form = LineFormat(
        text=parse_names("-text", own.text),
        labels=parse_names("-labels", own.labels) if own.labels else (),
        label_separator=separator_named(own.label_sep) or None,
        weight=own.weight or None,
        label_prefix=own.label,
        label_doc=own.file_format == "labelDoc",
    )
    output = own.output or "-"
    if output != "-":
        atomic.check_output(output, ["/dev/stdin" if table == "-" else table])
    maker = LineMaker(table, form)
    lines = maker.lines(read_rows(table, form.columns, separator_named(own.separator) or None, own.encoding or None))
    if output != "-":
        atomic.write_files({output: lines})
    else:
        while batch := b"".join(itertools.islice(lines, _LINES_PER_WRITE)):
            emit(batch)
    log.info(maker.summary())
