"""Setting up a test. Every command and method that tests a model calls `measure`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from embedgpu.config.settings import Settings, for_table
from embedgpu.core.corpus import Corpus
from embedgpu.errors import SettingsError
from embedgpu.evaluation import holdout, unknowns
from embedgpu.evaluation.evaluator import Conditions, Evaluator, Rule, TestPart
from embedgpu.evaluation.metrics import Metrics
from embedgpu.evaluation.tally import Tally
from embedgpu.prediction.calibrated import calibration_of
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.predictor import Predictor
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.text.in_memory import as_input
from embedgpu.text.inputs import Input, TextInput, warn_of_idle_table_settings


def require_testable(settings: Settings, *, is_filtered: bool = False, holds_out: bool = False) -> None:
    if settings.traits.learns_words:
        raise SettingsError(f"A {settings.objective} model has no labels to test. Only supervised models have.")
    if not settings.mode.has_pairs:
        raise SettingsError("Test is undefined in trainMode 5, which has no answers. Give another -trainMode.")
    if holds_out and (is_filtered or settings.mode.words_are_input):
        raise SettingsError("-heldOut needs a model whose inputs are items, as in trainMode 1, and no -filterBy.")
    if is_filtered and not settings.mode.has_fixed_input:
        raise SettingsError(
            "Filtering by known answers needs a fixed input, as in trainMode 0 or 4. Try -excludeInput 1."
        )


def measure(
    predictor: Predictor,
    data: Input | TestPart,
    rules: Sequence[Rule],
    conditions: Conditions,
    *,
    basedoc: Any = None,
    filter_by: Sequence[Input | Corpus] = (),
    held_out: Input | str | None = None,
    when_read: Callable[[int], object] = int,
    **changes: Any,
) -> list[Tally]:
    """Test a model on one reading of the data, and return a tally for each rule.

    `basedoc` gives the candidates, if they are not the labels. `filter_by` has true examples, whose answers do not
    compete. With `held_out`, an input or `holdout.LAST`, the lines are histories, and only our own rule applies.
    If only the peers' rules are asked for, `when_read` gets the number of examples as soon as it is known.
    `changes` are to the model's `seed` and `device`.
    """
    model = predictor.model.with_settings(dataclasses.replace(predictor.model.settings, train_word=False, **changes))
    is_filtered = bool(filter_by)
    require_testable(model.settings, is_filtered=is_filtered, holds_out=held_out is not None)
    path = conditions.prediction_file
    if path:
        inputs = [name for each in (data, held_out, *filter_by) if isinstance(each, Input) for name in each.paths]
        atomic.check_output(path, [*inputs, basedoc if isinstance(basedoc, str | os.PathLike) else None])
    candidates = basedoc if isinstance(basedoc, Candidates) else Candidates.of(model, basedoc)
    known = [each.examples_for(model) if isinstance(each, Input) else each for each in filter_by]

    # A filtered test is one part, since its own answers count among the known ones.
    parts: Iterable[TestPart]
    if not isinstance(data, Input):
        parts = [data]
    elif held_out is not None:
        parts = [holdout.read(model, data, held_out if isinstance(held_out, Input) else None)]
    elif Rule.OWN not in rules:
        parts = data.parts_for(model, when_read, whole=is_filtered)
    else:
        parts = [unknowns.read_whole(model, data)] if is_filtered else unknowns.read_in_parts(model, data)

    with atomic.replacing(path) if path else contextlib.nullcontext() as file:
        evaluator = Evaluator(predictor, model, candidates, rules, conditions, known, file)
        for part in parts:
            evaluator.add(part)
    return [evaluator.tallies[rule] for rule in rules]


def measure_as_fasttext(predictor: Predictor, path: FilePath, conditions: Conditions) -> Tally:
    """What fastText's `test` counts in a file."""
    data = TextInput.at(path, predictor.model.settings)
    return measure(predictor, data, [Rule.FASTTEXT], conditions)[0]


def evaluate(
    predictor: Predictor, data: Any, *, labels: Any, basedoc: Any, k: int, filter_by: Any, exclude_input: bool,
    prediction_file: FilePath | None, exclude_lhs: bool, seed: int, device: str | None, threshold: float, held_out: Any,
    by_probability: bool, table: Mapping[str, Any],
) -> Metrics:  # fmt: skip
    """The arguments are those of `Model.evaluate`."""
    settings = for_table(predictor.model.for_testing().settings, table)

    def opened(lines: Any, items: Any = None) -> Input:
        return as_input(lines, items, None, settings, predictor.model.dictionary.label_count)

    if basedoc is not None and settings.traits.is_classifier:
        raise SettingsError("A fastText model is tested on its labels, and takes no basedoc.")
    if by_probability:
        calibration_of(predictor.model)  # It refuses a model that has no probabilities.
        if basedoc is not None:
            raise SettingsError("Probabilities are those of all the labels, so they take no basedoc.")
    known = [filter_by] if isinstance(filter_by, str | os.PathLike) else filter_by
    if held_out is not None and not (isinstance(held_out, str) and held_out == holdout.LAST):
        is_text = labels is None or isinstance(held_out, str | os.PathLike)
        held_out = opened(held_out) if is_text else opened(None, held_out)
    examples, true_examples = opened(data, labels), [opened(each) for each in known]
    warn_of_idle_table_settings(settings, [examples, *true_examples])
    (tally,) = measure(
        predictor,
        examples,
        [Rule.OWN],
        Conditions(
            k,
            threshold,
            prediction_file,
            exclude_lhs,
            exclude_input,
            judges_classifier=True,
            by_probability=by_probability,
        ),
        basedoc=basedoc,
        filter_by=true_examples,
        held_out=held_out,
        seed=seed,
        device=predictor.resolve(device),
    )
    return tally.metrics()
