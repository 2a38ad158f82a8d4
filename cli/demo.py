"""`embedgpu demo`: train, test and predict on text that every Python has."""

import contextlib
import tempfile
from pathlib import Path

from embedgpu.cli.flags import Arguments
from embedgpu.cli.training import train_and_save
from embedgpu.console import transcript
from embedgpu.console.progress import ConsoleObserver
from embedgpu.console.streams import say
from embedgpu.core.model_data import ModelData
from embedgpu.datasets import docstrings
from embedgpu.errors import OutputError
from embedgpu.model import Model
from embedgpu.training.run import Given, Run

_SETTINGS = {"epoch": 20, "lr": 0.05, "margin": 0.3, "dim": 64}
_QUERIES = (
    "Wait until the coroutine is done, or cancel the task.",
    "Return the median of the data.",
    "Is this address in a private network?",
    "Send each record to a handler with a formatter.",
    "Extract a member from the archive.",
)


class _Report(ConsoleObserver):
    def read(self, model: ModelData, name: str, examples: int) -> None:
        say(f"\nTraining on {examples:,} sentences from the docstrings of {model.dictionary.label_count} modules.")


def _show_predictions(model: Model) -> None:
    found = model.predict([" ".join(docstrings.words_of(query)) for query in _QUERIES], k=3, device="cpu")
    for query, labels, scores in zip(_QUERIES, found.labels, found.scores, strict=True):
        pairs = zip(labels, scores, strict=True)
        guesses = (f"{label.removeprefix('__label__')} {score:.2f}" for label, score in pairs if label)
        say(f"  {query:56}{', '.join(guesses)}")


def run_demo(arguments: Arguments) -> None:
    kept = arguments.positional[0] if arguments.positional else None
    with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise OutputError(f"The folder '{folder}' is not empty. Name a new one.")
        say("Which module of Python's standard library is a sentence from?")
        training, test = docstrings.write_corpus(folder)
        files = {"model": folder / "model", "init_model": None, "validation_file": None}
        run = Run(Given(training), _SETTINGS | arguments.settings | files, observer=_Report(epoch_lines=False))
        train_and_save(run)
        model = Model(run.model)
        say(f"\nTesting on other docstrings. Guessing would give a hit@1 of {1 / max(1, len(model.labels)):.2f}.")
        transcript.metrics(model.evaluate(test, seed=run.settings.seed))
        say("\nPredictions for new sentences:")
        _show_predictions(model)
        if kept:
            say(f"\nThe data and the model are in {folder}.")
