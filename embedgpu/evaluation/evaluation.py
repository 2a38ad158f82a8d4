"""The names that `starwrap` tests with."""

from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.evaluation.evaluator import Conditions, Rule
from embedgpu.evaluation.metrics import Metrics
from embedgpu.evaluation.setup import measure, require_testable
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.predictor import Predictor
from embedgpu.system.paths import FilePath

__all__ = ["Request", "evaluate_as_starspace", "require_testable"]


def Request(k: int, prediction_file: FilePath | None, exclude_lhs: bool, exclude_input: bool) -> Conditions:
    return Conditions(k, prediction_file=prediction_file, exclude_lhs=exclude_lhs, exclude_input=exclude_input)


def evaluate_as_starspace(model: ModelData, parts: list[Corpus], candidates: Candidates, asked: Conditions) -> Metrics:
    (corpus,) = parts
    return measure(Predictor(model), corpus, [Rule.STARSPACE], asked, basedoc=candidates)[0].metrics()
