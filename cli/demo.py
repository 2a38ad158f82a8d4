"""`embedgpu demo`: train, test and predict on text that every Python has."""

import contextlib
import tempfile
from pathlib import Path

from embedgpu.backends.choice import open_backend
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import SETTING_NAMES, make_settings, only_settings
from embedgpu.console import transcript
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import say
from embedgpu.core.model_data import ModelData
from embedgpu.datasets import docstrings
from embedgpu.errors import OutputError
from embedgpu.formats import files
from embedgpu.inference import evaluation, lookup
from embedgpu.inference.candidates import Candidates
from embedgpu.inference.queries import Lines, bags_of
from embedgpu.inference.ranking import Ranker
from embedgpu.text import reader
from embedgpu.text.source import Source
from embedgpu.training.fit import fit

_SETTINGS = {"epoch": 20, "lr": 0.05, "margin": 0.3, "dim": 64}
_USED_FLAGS = SETTING_NAMES - {"model", "init_model", "validation_file"} | {"verbose", "debug"}
_QUERIES = (
    "Wait until the coroutine is done, or cancel the task.",
    "Return the median of the data.",
    "Is this address in a private network?",
    "Send each record to a handler with a formatter.",
    "Extract a member from the archive.",
)


def _show_predictions(model: ModelData) -> None:
    candidates = Candidates.labels(model)
    lines = Lines([" ".join(docstrings.words_of(query)).encode() for query in _QUERIES], "the demo", 1)
    ranker = Ranker(open_backend("cpu", 1), model, candidates.bags)
    for query, scored in zip(_QUERIES, lookup.best_candidates(ranker, bags_of(lines, model), 3), strict=True):
        names = (model.dictionary.symbols.at(model.dictionary.word_count + index).decode() for index, _ in scored)
        guesses = (
            f"{name.removeprefix('__label__')} {score:.2f}" for name, (_, score) in zip(names, scored, strict=True)
        )
        say(f"  {query:56}{', '.join(guesses)}")


def run_demo(arguments: Arguments) -> None:
    transcript.warn_of_unused(arguments.given, _USED_FLAGS, "demo")
    settings = make_settings(_SETTINGS | only_settings(arguments.given))
    kept = arguments.positional[0] if arguments.positional else None
    with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise OutputError(f"The folder '{folder}' is not empty. Name a new one.")
        say("Which module of Python's standard library is a sentence from?")
        training, test = docstrings.write_corpus(folder)
        dictionary, corpus = reader.read_training_data(Source.single(training), settings)
        say(f"\nTraining on {corpus.lines:,} sentences from the docstrings of {dictionary.label_count} modules.")
        model = ModelData.untrained(settings, dictionary)

        def save(suffix: str) -> None:
            files.save(model, files.with_tsv(folder / "model", suffix))

        fit(model, corpus, None, ConsoleObserver(epoch_lines=False), save)
        save("")
        say(f"\nTesting on other docstrings. Guessing would give a hit@1 of {1 / max(1, dictionary.label_count):.2f}.")
        examples = reader.read_examples(Source.single(test), settings, dictionary)
        transcript.metrics(evaluation.evaluate(model, examples, Candidates.labels(model)))
        say("\nPredictions for new sentences:")
        _show_predictions(model)
        if kept:
            say(f"\nThe data and the model are in {folder}.")
