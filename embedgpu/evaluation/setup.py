"""Setting up a test from a user's arguments."""

import dataclasses
import os
from typing import Any

from embedgpu.errors import SettingsError
from embedgpu.evaluation import evaluation, holdout, unknowns
from embedgpu.evaluation.metrics import Metrics
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.predictor import Predictor
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.text.in_memory import as_input


def evaluate(
    predictor: Predictor,
    data: Any,
    *,
    labels: Any,
    basedoc: Any,
    k: int,
    filter_by: Any,
    exclude_input: bool,
    prediction_file: FilePath | None,
    exclude_lhs: bool,
    seed: int,
    device: str | None,
    threshold: float,
    held_out: Any,
) -> Metrics:
    """The arguments are those of `Model.evaluate`."""
    settings = dataclasses.replace(
        predictor.model.settings, seed=seed, device=predictor.resolve(device), train_word=False
    )
    model = predictor.model.with_settings(settings)
    known = [filter_by] if isinstance(filter_by, str | os.PathLike) else list(filter_by)
    evaluation.require_testable(settings, bool(known), held_out is not None)
    examples = as_input(data, labels, None, settings, model.dictionary.label_count)
    sources = [examples, *(as_input(each, None, None, settings) for each in known)]
    if held_out is not None and not (isinstance(held_out, str) and held_out == holdout.LAST):
        is_text = labels is None or isinstance(held_out, str | os.PathLike)
        lines, items = (held_out, None) if is_text else (None, held_out)
        sources.append(as_input(lines, items, None, settings, model.dictionary.label_count))
    if prediction_file:
        named = [basedoc] if isinstance(basedoc, str | os.PathLike) else []
        atomic.check_output(prediction_file, [*named, *(path for source in sources for path in source.paths)])
    if basedoc is not None and settings.traits.outputs:
        raise SettingsError("A fastText model is tested on its labels, and takes no basedoc.")
    candidates = basedoc if isinstance(basedoc, Candidates) else Candidates.of(model, basedoc)
    parts = unknowns.read(model, examples, whole=bool(known)) if held_out is None else holdout.read(model, *sources)
    others = [source.examples_for(model) for source in sources[1:] if known]
    request = evaluation.Request(k, prediction_file, exclude_lhs, exclude_input, others, True, threshold)
    return evaluation.evaluate(model, parts, candidates, request)
