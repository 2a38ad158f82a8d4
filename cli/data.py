"""`embedgpu dataset` and `embedgpu convert`."""

import itertools
import logging
import shlex
from pathlib import Path

from embedgpu.cli.commands import ConvertFlags, DatasetFlags
from embedgpu.cli.flags import Arguments, UsageError
from embedgpu.console.streams import emit, say
from embedgpu.datasets.catalog import find_dataset
from embedgpu.datasets.columns import parse_names
from embedgpu.datasets.install import NOTES_FILE, install
from embedgpu.datasets.relations import HistoryMaker, TripleMaker
from embedgpu.datasets.tables import read_rows, separator_named
from embedgpu.datasets.training_lines import LineFormat, LineMaker
from embedgpu.errors import SettingsError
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


def _line_maker(table: str, own: ConvertFlags) -> LineMaker:
    kinds = {"-text": own.text, "-groupBy": own.group_by, "-triples": own.triples}
    if len(chosen := [flag for flag, columns in kinds.items() if columns]) != 1:
        raise UsageError(
            f"{' and '.join(chosen)} cannot go together." if chosen else "-text must be given, or -groupBy or -triples."
        )
    form = LineFormat(
        text=() if own.group_by else parse_names(chosen[0], own.text or own.triples),
        labels=parse_names("-labels", own.labels) if own.labels else (),
        label_separator=separator_named(own.label_sep) or None,
        weight=own.weight or None,
        label_prefix=own.label,
        label_doc=own.file_format == "labelDoc",
    )
    has_three_columns = len(form.text) == len(form.columns) == 3
    refusals = {
        "-orderBy needs -groupBy.": own.order_by and not own.group_by,
        "-usersOf needs -groupBy.": own.users_of and not own.group_by,
        "-groupBy needs -labels, the column of items.": own.group_by and not own.labels,
        "-fileFormat labelDoc needs -text.": form.label_doc and not own.text,
        "-triples needs three columns, and no -labels or -weight.": own.triples and not has_three_columns,
    }
    for refusal in filter(refusals.get, refusals):
        raise SettingsError(refusal)
    if own.group_by:
        return HistoryMaker(table, form, own.group_by, own.order_by or None)
    return (TripleMaker if own.triples else LineMaker)(table, form)


def run_convert(arguments: Arguments[ConvertFlags]) -> None:
    table, own = arguments.positional[0], arguments.own
    maker = _line_maker(table, own)
    output = own.output or "-"
    if output != "-":
        atomic.check_output(output, ["/dev/stdin" if table == "-" else table, own.users_of or None])
    layout = maker.columns, separator_named(own.separator) or None, own.encoding or None, own.header
    if own.users_of and isinstance(maker, HistoryMaker):
        maker.follow(read_rows(own.users_of, *layout))
    lines = maker.lines(read_rows(table, *layout))
    if output != "-":
        atomic.write_files({output: lines})
    else:
        while batch := b"".join(itertools.islice(lines, _LINES_PER_WRITE)):
            emit(batch)
    log.info(maker.summary())
