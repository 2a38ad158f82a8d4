"""Testing a model: the rank of each example's answer among the candidates."""

import contextlib
from collections.abc import Iterable, Iterator

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.evaluation.holdout import Holdout
from embedgpu.evaluation.metrics import Metrics
from embedgpu.evaluation.trial import Request, Trial
from embedgpu.evaluation.unknowns import Examples
from embedgpu.prediction.candidates import Candidates
from embedgpu.system import atomic


def require_testable(settings: Settings, filtered: bool = False, holds_out: bool = False) -> None:
    if settings.traits.learns_words:
        raise SettingsError(f"A {settings.objective} model has no labels to test. Only supervised models have.")
    if not settings.mode.has_pairs:
        raise SettingsError("Test is undefined in trainMode 5, which has no answers. Give another -trainMode.")
    if holds_out and (filtered or settings.mode.words_are_input):
        raise SettingsError("-heldOut needs a model whose inputs are items, as in trainMode 1, and no -filterBy.")
    if filtered and not settings.mode.has_fixed_input:
        raise SettingsError(
            "Filtering by known answers needs a fixed input, as in trainMode 0 or 4. Try -excludeInput 1."
        )


@contextlib.contextmanager
def _trial(model: ModelData, candidates: Candidates, request: Request) -> Iterator[Trial]:
    with atomic.replacing(request.prediction_file) if request.prediction_file else contextlib.nullcontext() as file:
        yield Trial(model, candidates, request, file)


def evaluate(
    model: ModelData, parts: Iterable[Examples | Corpus] | Holdout, candidates: Candidates, request: Request
) -> Metrics:
    """Our own metrics, in which what the model cannot answer counts as missed.

    With known examples, the test set must be one part, since its own answers count among them.
    """
    if isinstance(parts, Holdout):
        with _trial(model, candidates, request._replace(exclude_input=True, top_k_metrics=True)) as trial:
            trial.add_held_out(parts)
        return trial.metrics()
    examples = (Examples(part) if isinstance(part, Corpus) else part for part in parts)
    if request.prediction_file:
        return evaluate_both_ways(model, examples, candidates, request)[0]
    trial = Trial(model, candidates, request, None)
    for part in examples:
        trial.add_examples(part)
    return trial.metrics()


def evaluate_as_starspace(
    model: ModelData, parts: Iterable[Corpus], candidates: Candidates, request: Request
) -> Metrics:
    """StarSpace's hits and mean rank, of lines from which all that the model does not know has vanished."""
    with _trial(model, candidates, request) as trial:
        for corpus in parts:
            trial.add_as_starspace(corpus)
    return trial.as_starspace.metrics()


def evaluate_both_ways(
    model: ModelData, parts: Iterable[Examples], candidates: Candidates, request: Request
) -> tuple[Metrics, Metrics]:
    """Our metrics and StarSpace's, from one reading. The prediction file has the examples of StarSpace's."""
    with _trial(model, candidates, request) as trial:
        for part in parts:
            trial.add_examples(part)
            trial.add_as_starspace(part.as_peers_read(model.settings))
    return trial.metrics(), trial.as_starspace.metrics()
