"""The steps of `quantize` before and after pruning: make a plan, and code the rows that are left."""

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.backends.choice import Backends
from embedgpu.config.fasttext import QuantizeOptions, implied_settings
from embedgpu.config.settings import make_settings
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES, CodedSide, Matrix, QuantizedTables
from embedgpu.core.tables import Rows, Side, Tables
from embedgpu.errors import SettingsError
from embedgpu.quantization import coding
from embedgpu.quantization.budget import plan_by_budget
from embedgpu.quantization.fasttext_plan import plan_as_fasttext
from embedgpu.quantization.plan import PLAIN, Plan, fits_ftz
from embedgpu.quantization.pruning import word_sums
from embedgpu.quantization.worth import feature_rows
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase


def require_quantizable(model: ModelData, options: QuantizeOptions) -> None:
    settings, labels = model.settings, model.dictionary.label_count
    has_documents = settings.label_doc and settings.mode.has_pairs
    if settings.traits.learns_words or not (labels or has_documents):
        raise SettingsError("Only a model with labels or documents can be quantised, and this one has word vectors.")
    if isinstance(model.tables, QuantizedTables):
        raise SettingsError("This model is quantised already. Start from the one that it was made from.")
    if options.qout and labels < CODES:
        raise SettingsError(f"-qout needs {CODES} labels or more, and there are {labels}.")


def prepared(model: ModelData, options: QuantizeOptions) -> ModelData:
    """The model, verified, with the options' device and threads, and with no file to write when it is trained."""
    require_quantizable(model, options)
    model.origin.verify()
    implied = implied_settings("supervised") if model.settings.traits.is_classifier else {}
    chosen = {"device": options.device, "thread": options.thread, "deterministic": options.deterministic}
    return model.with_settings(make_settings(model.settings.stored() | implied | chosen))


def plan_for(model: ModelData, options: QuantizeOptions) -> Plan:
    """With a limit on its rows or bytes, a classifier that fastText can load is quantised as fastText would do it."""
    if not fits_ftz(model.settings):
        return plan_by_budget(model, options)
    plan = plan_as_fasttext(model, options) if options.cutoff >= 0 or options.size else plan_by_budget(model, options)
    if len(plan.kept) * -(-model.settings.dim // plan.feature_run) > INT32_MAX:
        raise SettingsError(f"fastText's format holds at most {INT32_MAX:,} codes. Give a -cutoff, or a higher -dsub.")
    return plan


def coded(model: ModelData, plan: Plan, options: QuantizeOptions) -> ModelData:
    """A model from `pruned`, with its rows replaced by their codes."""
    settings, tables, regions = model.settings, model.tables, model.tables.regions
    threads = usable_threads(settings.thread)

    def lost_by_words(lost_by_buckets: np.ndarray) -> np.ndarray:
        lost = np.pad(lost_by_buckets, ((len(model.dictionary), 0), (0, 0)))
        return word_sums(model, regions.ids("words"), Rows.of(lost))

    def code_matrix(
        first: np.ndarray, rest: np.ndarray, run: int, backend: Backend, amends: coding.Amends | None = None
    ) -> Matrix:
        if run == PLAIN:
            return np.concatenate([first, rest])
        coder = coding.Coder(backend, options.seed, threads)
        if plan.as_fasttext:
            return coder.as_fasttext([first, rest], run, has_lengths=options.qnorm)
        return coder.unbiased(first, rest, run, amends)

    def code_side(side: Side, backend: Backend) -> CodedSide:
        labels = tables.region("labels") if side is Side.LEFT else tables.values[side, regions.span("labels")]
        features = None
        if side in plan.sides:
            words, buckets = feature_rows(model, side)
            amends = lost_by_words if plan.folds_into_words else None
            features = code_matrix(words, buckets, plan.feature_run, backend, amends)
        return CodedSide(features, code_matrix(labels, labels[:0], plan.label_run, backend))

    def code(backend: Backend) -> Tables:
        return QuantizedTables([code_side(side, backend) for side in list(Side)[: tables.sides]], tables.dim, regions)

    cpu_seconds = tables.sides * coding.cpu_seconds(tables.rows, settings.dim, threads)
    with phase("quantising"):
        quantized = Backends(settings, announce=True).run(None, cpu_seconds, code)
    history = model.history if plan.as_fasttext else []
    return ModelData(settings, model.dictionary, quantized, history, calibration=model.calibration)
