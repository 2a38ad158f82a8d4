"""`embedgpu dataset` and `embedgpu convert`."""

import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from embedgpu.cli.commands import ConvertFlags, DatasetFlags
from embedgpu.cli.flags import Arguments, UsageError
from embedgpu.console.streams import emit, say
from embedgpu.curation.relations import HistoryMaker, TripleMaker
from embedgpu.curation.training_lines import Converter
from embedgpu.datasets.catalog import find_dataset
from embedgpu.datasets.install import NOTES_FILE, install
from embedgpu.errors import SettingsError
from embedgpu.system import atomic, streams
from embedgpu.tabular.gathering import gathered
from embedgpu.tabular.layout import Format, separator_named
from embedgpu.tabular.opening import format_named, open_table
from embedgpu.text.line_format import LineFormat, column_names, spelling_of

log = logging.getLogger("embedgpu")
_PIECE_SIZE, _COMPRESSED_PIECE_SIZE = 1 << 16, 1 << 22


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


def _line_maker(table: str, own: ConvertFlags) -> Converter:
    kinds = {"-text": own.text, "-groupBy": own.group_by, "-triples": own.triples}
    chosen = [flag for flag, columns in kinds.items() if columns]
    if not chosen:
        raise UsageError("-text must be given, or -groupBy or -triples.")
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(chosen)} cannot go together.")
    form = LineFormat(
        text=() if own.group_by else column_names(chosen[0], own.text or own.triples),
        labels=column_names("-labels", own.labels) if own.labels else (),
        label_separator=separator_named(own.label_sep),
        weight=own.weight,
        label_prefix=own.label,
        label_doc=own.file_format == "labelDoc",
        space=own.space_as,
    )
    has_three_columns = len(form.text) == len(form.columns) == 3
    is_one_word = spelling_of(form.space).split() == [form.space]
    refusals = {
        "-labelSep needs -labels.": own.label_sep and not own.labels,
        "-weight cannot go with -fileFormat labelDoc, whose lines have no weights.": own.weight and form.label_doc,
        f"-spaceAs cannot be empty or hold white space, as {form.space!r} does.": not is_one_word,
        "-orderBy needs -groupBy.": own.order_by and not own.group_by,
        "-timeFormat needs -orderBy.": own.time_format and not own.order_by,
        "-usersOf needs -groupBy.": own.users_of and not own.group_by,
        "-groupBy needs -labels, the column of items.": own.group_by and not own.labels,
        "-fileFormat labelDoc needs -text.": form.label_doc and not own.text,
        "-triples needs three columns, and no -labels or -weight.": own.triples and not has_three_columns,
        "-relationPrefix needs -triples.": own.relation_prefix and not own.triples,
        "-relationPrefix cannot hold white space.": any(map(str.isspace, own.relation_prefix)),
        "-spaceAs needs -labels or -triples.": own.space_as != LineFormat.space and not (own.labels or own.triples),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise SettingsError(refusal)
    if own.group_by:
        return HistoryMaker(table, form, own.group_by, own.order_by, own.time_format)
    if own.triples:
        return TripleMaker(table, form, own.relation_prefix)
    return Converter(table, form)


def _pieces(lines: Iterator[bytes], compression: str | None) -> Iterator[bytes]:
    """Many lines at a time, each time compressed as a whole stream."""
    for some in gathered(lines, len, _COMPRESSED_PIECE_SIZE if compression else _PIECE_SIZE):
        piece = b"".join(some)
        yield streams.compress(piece, compression) if compression else piece


def run_convert(arguments: Arguments[ConvertFlags]) -> None:
    path, own = arguments.positional[0], arguments.own
    maker = _line_maker(path, own)
    output = own.output or "-"
    if output != "-":
        if format_named(output) in (Format.PARQUET, Format.JSON_LINES):
            raise SettingsError(f"convert writes plain lines, so its output should not be named '{output}'.")
        atomic.check_output(output, ["/dev/stdin" if path == "-" else path, own.users_of or None])
    layout = replace(own.layout, list_separator=separator_named(own.label_sep))
    if own.users_of and isinstance(maker, HistoryMaker):
        with open_table(own.users_of, maker.pair_columns, layout) as other:
            maker.follow(other.batches(maker.pair_columns))
    with open_table(path, maker.columns, layout) as table:
        pieces = _pieces(maker.lines(table.batches(maker.columns)), streams.compression_named(output))
        if output != "-":
            atomic.write_files({output: pieces})
        else:
            for piece in pieces:
                emit(piece)
    log.info(maker.summary())
