"""`embedgpu export`, `embedgpu info` and `embedgpu plot`."""

import logging

from embedgpu.cli.commands import QUERYING, ExportFlags, PlotFlags
from embedgpu.cli.flags import Arguments, warn_of_unused
from embedgpu.cli.plotting import plot
from embedgpu.config.fasttext import Options, as_options
from embedgpu.config.objectives import Tool
from embedgpu.config.settings import SPECS, make_settings
from embedgpu.config.specs import show, specs_of
from embedgpu.console.streams import say
from embedgpu.core.quantized import QuantizedTables
from embedgpu.formats import files
from embedgpu.formats.files import Format, Opened
from embedgpu.formats.prepared import Prepared, holds_corpus
from embedgpu.system import atomic
from embedgpu.system.memory import format_size

log = logging.getLogger("embedgpu")
_SHOWN_SYMBOLS = 8


def _open(arguments: Arguments) -> Opened:
    """It is verified, also where -mmap maps it."""
    opened = files.load(arguments.positional[0], arguments.settings)
    opened.model.origin.verify()
    return opened


def run_export(arguments: Arguments[ExportFlags]) -> None:
    source, target = arguments.positional
    name, inputs = arguments.own.format, [source]
    if name == "projector":
        written = files.save_for_projector(_open(arguments).model, target, inputs)
    else:
        files.check_target(target)
        if name != Format.MODEL2VEC.value:
            atomic.check_output(target, inputs)
        files.save_as(_open(arguments).model, target, name, inputs)
        written = [target]
    say(f"Wrote {', '.join(map(str, written))}.")


def _corpus_facts(arguments: Arguments) -> dict[str, str]:
    warn_of_unused(arguments.given, {"thread", "mmap", "verbose", "debug"}, "for a corpus, info")
    prepared, settings = Prepared(arguments.positional[0]), make_settings(arguments.settings)
    dictionary, corpus = prepared.read(settings)
    return {
        "format": "prepared corpus",
        "examples": f"{corpus.lines:,}",
        "words": f"{dictionary.word_count:,}",
        "labels": f"{dictionary.label_count:,}",
        "settings": " ".join(f"-{SPECS[name].flag} {show(value)}" for name, value in prepared.stored.items()),
        "checksums": "match" if prepared.has_checksums else "none",
    }


def _model_facts(arguments: Arguments) -> dict[str, str]:
    warn_of_unused(arguments.given, QUERYING - {"device"}, "info")
    model, kind, stored = _open(arguments)
    dictionary, tables, is_quantized = model.dictionary, model.tables, isinstance(model.tables, QuantizedTables)

    def symbols(first: int, count: int) -> str:
        shown = ", ".join(repr(model.name_of(row)) for row in range(first, first + min(count, _SHOWN_SYMBOLS)))
        return f"{count:,}" + (f": {shown}" if count else "") + ", ..." * (count > _SHOWN_SYMBOLS)

    has_options = model.settings.traits.tool is Tool.FASTTEXT
    specs, shown = (specs_of(Options), as_options(stored)) if has_options else (SPECS, stored)
    rows = {
        "format": kind.value + f", {model.settings.objective}" * has_options + ", quantised" * is_quantized,
        "words": symbols(0, dictionary.word_count),
        "labels": symbols(dictionary.word_count, dictionary.label_count),
        "tables": f"{tables.sides} of {tables.rows:,} x {tables.dim}, {format_size(4 * tables.rows * tables.dim)} each",
        "settings": " ".join(f"-{specs[name].flag} {show(value)}" for name, value in shown.items()),
    }
    if kind.is_complete:
        rows["tokens read"] = f"{dictionary.token_count:,}"
    if model.history:
        last = model.history[-1]
        validation = "" if last.validation_error is None else f", validation error {last.validation_error:g}"
        rows["training"] = f"{last.index + 1} epochs, the last with error {last.train_error:g}{validation}"
    return rows | {"checksums": "match" if model.origin.has_checksum else "none"}


def run_info(arguments: Arguments) -> None:
    facts = (_corpus_facts if holds_corpus(arguments.positional[0]) else _model_facts)(arguments)
    say(*(f"{name:13}{value}" for name, value in facts.items()))


def run_plot(arguments: Arguments[PlotFlags]) -> None:
    path, points = arguments.own.output, arguments.own.points
    atomic.check_output(path, arguments.positional)
    model = _open(arguments).model
    among = arguments.own.among or ("labels" if model.dictionary.label_count else "words")
    if not model.history:
        log.info("this file holds no training history, so only the map is drawn")
    plot(model, path, points, among)
    say(f"Wrote {path}.")
