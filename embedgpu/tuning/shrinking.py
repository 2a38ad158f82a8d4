"""Making a trained model small: prune it, train what is left again, and code that."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from embedgpu.config.fasttext import QuantizeOptions
from embedgpu.config.settings import for_table, only_table_settings
from embedgpu.config.specs import warn_of_idle
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.quantization.pruning import pruned, renumbered
from embedgpu.quantization.quantizing import coded, plan_for, prepared, require_quantizable
from embedgpu.text.inputs import warn_of_idle_table_settings
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run

log = logging.getLogger("embedgpu")


def quantized(model: ModelData, options: QuantizeOptions, corpus: Corpus | None, observer: Observer) -> ModelData:
    """With -retrain, it needs a `corpus` that was read for this model."""
    model = prepared(model, options)
    plan = plan_for(model, options)
    small = pruned(model, plan)
    if not plan.keeps_scores:
        small = replace(small, calibration=None)
    if options.retrains and corpus and small is not model:
        again = replace(small.settings, epoch=options.epoch, lr=options.lr, seed=options.seed)
        small = replace(small, settings=again, history=[], calibration=None)
        with Run(observer=observer) as run:
            run.use(renumbered(corpus.on_host(), model.dictionary, small.dictionary))
            run.fit(small)
    return coded(small, plan, options)


def quantized_on(data: Given, model: ModelData, keywords: Mapping[str, Any], observer: Observer) -> ModelData:
    """For data and keywords as a user gives them. The data is read only if it is needed."""
    table = only_table_settings(keywords)
    settings = for_table(model.settings, table)
    inherited: dict[str, Any] = {"device": settings.device, "thread": settings.thread}
    if not settings.traits.is_fasttext:  # fastText's defaults do not suit its optimiser.
        inherited |= {"lr": settings.lr, "epoch": settings.epoch}
    options = QuantizeOptions(**inherited | {name: keywords[name] for name in keywords.keys() - table.keys()})
    require_quantizable(model, options)
    warn_of_idle(options, inherited.keys() - keywords.keys())
    if options.retrain and data.data is None and data.labels is None:
        raise SettingsError("-retrain needs the training data as input.")
    corpus = None
    if options.retrains:
        examples = data.opened(settings)
        warn_of_idle_table_settings(settings, [examples])
        corpus = examples.examples_for(model)
    elif table:
        log.warning(f"without retraining, quantize does not use {', '.join(table)}")
    small = quantized(model, options, corpus, observer)
    if model.calibration and not small.calibration:
        log.warning(
            "pruning so far, or retraining, changes the scores, so the quantised model has no calibration. "
            "`Model.calibrated` fits a new one, and so does `tune` with a model size"
        )
    return small
