"""Making a trained classifier small: prune it, train what is left again, and code that."""

from dataclasses import replace

from embedgpu.config.fasttext import QuantizeOptions
from embedgpu.config.specs import warn_of_idle
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.quantization.quantizing import coded, pruned, renumbered, require_quantizable
from embedgpu.training.observer import Observer
from embedgpu.training.run import Given, Run


def quantized(model: ModelData, options: QuantizeOptions, corpus: Corpus | None, observer: Observer) -> ModelData:
    """With -retrain, it needs a `corpus` that was read for this model."""
    small = pruned(model, options)
    if options.retrain and corpus and small.dictionary is not model.dictionary:
        again = replace(small.settings, epoch=options.epoch, lr=options.lr, seed=options.seed)
        small = replace(small, settings=again, history=[])
        with Run(observer=observer) as run:
            run.use(renumbered(corpus.on_host(), model.dictionary, small.dictionary))
            run.fit(small)
    return coded(small, options)


def quantized_on(data: Given, model: ModelData, options: QuantizeOptions, observer: Observer) -> ModelData:
    """For data as a user gives it, which is read only if it is needed."""
    require_quantizable(model, options)
    warn_of_idle(options)
    if options.retrain and data.data is None:
        raise SettingsError("-retrain needs the training data as input.")
    corpus = data.opened(model.settings).examples_for(model) if options.retrain and options.cutoff else None
    return quantized(model, options, corpus, observer)
