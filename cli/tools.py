"""StarSpace's utilities: embed_doc, query_nn, query_predict and print_ngrams."""

import logging
from collections.abc import Callable, Iterable

from embedgpu.cli.flags import Arguments, parse_count
from embedgpu.config.objectives import Tool
from embedgpu.console import transcript
from embedgpu.console.streams import emit, say
from embedgpu.console.transcript import neighbour_lines
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import BagSpeller
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.formats.files import Opened
from embedgpu.formats.rows import format_numbers
from embedgpu.prediction import lookup
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.predictor import Predictor, Scored
from embedgpu.prediction.queries import NumberedLines, bags_of, bags_of_sentences, read_lines
from embedgpu.text.source import Source

log = logging.getLogger("embedgpu")
_PROMPT = b"Enter some text: "


def _open(arguments: Arguments) -> tuple[Opened, Predictor]:
    opened = transcript.load_model(arguments.positional[0], arguments.settings, arguments.given.get("verbose", False))
    return opened, Predictor(opened.model)


def _announce_labels(opened: Opened) -> None:
    if opened.format.is_complete and opened.model.settings.traits.tool is Tool.STARSPACE:
        transcript.candidates(Candidates.labels(opened.model), None)


def _query_bags(lines: NumberedLines, model: ModelData) -> Bags:
    return bags_of(lines, model, tab_separates=model.settings.traits.ends_lines)


def _converse(model: ModelData, answer: Callable[[NumberedLines], Iterable[bytes]]) -> None:
    """Answer each line of standard input, up to an empty one."""
    emit(_PROMPT)
    for lines in read_lines(Source.single("-"), model):
        texts = lines.texts[: lines.texts.index(b"")] if b"" in lines.texts else lines.texts
        if texts:
            for text in answer(lines._replace(texts=texts)):
                emit(text + _PROMPT)
        if len(texts) < len(lines.texts):
            return


def run_embed_doc(arguments: Arguments) -> None:
    path = arguments.positional[1] if len(arguments.positional) > 1 else "-"
    source = Source.single(path)
    opened, predictor = _open(arguments)
    _announce_labels(opened)
    if len(arguments.positional) == 1:
        say("Input your sentence / document now:")
    for lines in read_lines(source, opened.model):
        vectors = predictor.vectors(bags_of(lines, opened.model, optional_weights=True))
        pairs = zip(lines.texts, format_numbers(vectors, b" "), strict=True)
        emit(b"".join(b"%s\n%s \n" % (text, numbers[1:]) for text, numbers in pairs))


def run_query_nn(arguments: Arguments) -> None:
    k = parse_count("K", arguments.positional[1]) if len(arguments.positional) > 1 else 5
    opened, predictor = _open(arguments)
    model = opened.model
    _announce_labels(opened)
    transcript.loaded_arguments(model.settings)

    def answer(lines: NumberedLines) -> Iterable[bytes]:
        bags = bags_of_sentences(lines.texts, model) if model.settings.traits.outputs else _query_bags(lines, model)
        return (neighbour_lines(model, scored) for scored in predictor.neighbours(bags, k))

    _converse(model, answer)


def run_query_predict(arguments: Arguments) -> None:
    k = parse_count("K", arguments.positional[1])
    basedoc = arguments.positional[2] if len(arguments.positional) > 2 else None
    (model, kind, _), predictor = _open(arguments)
    candidates = Candidates.of(model, basedoc)
    if kind.is_complete:
        transcript.candidates(candidates, basedoc)
        transcript.loaded_arguments(model.settings)
    transcript.candidates(candidates, basedoc)
    searched = CandidateIndex(model, candidates).as_peers_answer()
    spell = BagSpeller(model.dictionary).cached(candidates.bags)

    def listing(scored: Scored) -> bytes:
        return b"".join(b"%d[%g]: %s\n" % (i, score, spell(index)) for i, (index, score) in enumerate(scored)) + b"\n"

    _converse(model, lambda lines: map(listing, predictor.best(searched, _query_bags(lines, model), k)))


def run_print_ngrams(arguments: Arguments) -> None:
    if len(arguments.positional) > 1:
        log.warning(f"print_ngrams does not use its second argument, {arguments.positional[1]!r}")
    opened, _ = _open(arguments)
    model = opened.model
    _announce_labels(opened)
    if not opened.format.is_complete:
        raise SettingsError("A text model has no n-gram rows. Give the binary model.")
    if model.settings.ngrams == 1:
        raise SettingsError("The model has no n-grams: it was trained with -ngrams 1.")
    for lines in read_lines(Source.single("-"), model):
        for number, text in enumerate(lines.texts, lines.first_number):
            row = lookup.ngram_row(lines._replace(texts=[text], first_number=number), model)
            emit(text + format_numbers(model.tables.lhs[row : row + 1], b"\t")[0] + b"\n")
