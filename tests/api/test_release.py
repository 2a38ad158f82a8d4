"""What the last release offered is still there, and what the first pickled still loads.

Both fixtures were recorded with the released code. `surface.json` is the output of `surface.py`.
"""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from surface import surface, undocumented

import embedgpu

RELEASE = Path(__file__).parents[1] / "fixtures" / "v1"
REQUIRED = "<class 'inspect._empty'>"
# Defaults that were wrong. The changelog has the upgrade step for each.
CHANGED = {"embedgpu convert": {"encoding"}}
CHANGED["embedgpu classify"] = {"labelField", "scoreField"}  # With one model, they come to the same names.
CHANGED |= {
    name: {"cutoff", "dsub"} for name in ("embedgpu.quantize", "embedgpu quantize", "embedgpu fasttext quantize")
}
# scikit-learn warns of any pickle from another of its versions.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def test_every_released_name_argument_and_flag_is_still_there():
    now = surface()
    for name, then in json.loads((RELEASE.parent / "surface.json").read_text()).items():
        then = {key: now[name][key] if key in CHANGED.get(name, ()) else value for key, value in then.items()}
        assert name in now and {key: now[name].get(key) for key in then} == then, name
        added = [value for key, value in now[name].items() if key not in (*then, "table")]  # That is `**table`.
        assert not any(isinstance(value, list) and value[1] == REQUIRED for value in added), name


def test_the_docs_show_every_public_name():
    assert not undocumented(surface(), Path(__file__).parents[2])


@pytest.fixture(params=["as released", "pickled again"])
def objects(request):
    loaded = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    return loaded if request.param == "as released" else pickle.loads(pickle.dumps(loaded))


def test_released_models_and_estimators_give_the_same_results(objects):
    expected = json.loads((RELEASE / "objects.json").read_text())
    queries = expected.pop("queries")
    actual = {
        "embedded": objects["model"].embed(queries),
        "probabilities": objects["supervised"].predict(queries, k=2).scores,
        "decisions": objects["classifier"].decision_function(queries),
        "transformed": objects["transformer"].transform(queries),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=2e-6)
    assert objects["supervised"].labels == (1, 2)
    assert objects["classifier"].predict(queries[:2]).tolist() == ["eggs", "baking"]
    assert len(objects["transformer"].get_feature_names_out()) == 4


def test_released_results_load_whole(objects):
    model, found = objects["model"], objects["predictions"]
    assert objects["epoch"] == model.history[-1] == embedgpu.Epoch(1, 0, 0)
    assert objects["coverage"] == model.coverage == embedgpu.Coverage(8, 0, 1, 121 / 122)
    assert objects["metrics"] == model.evaluate(["boil egg", "bake bread"] * 20, labels=["eggs", "baking"] * 20, k=1)
    assert objects["metrics"].per_label["eggs"] == embedgpu.LabelScores(1, 1, 1, 20)
    assert isinstance(found, embedgpu.Predictions) and found.known.tolist() == [True, True, False]
    assert found.labels[:, 0].tolist() == ["eggs", "baking", None]
    assert (type(objects["error"]), str(objects["error"])) == (embedgpu.DataError, "no lines")


def test_new_pickles_name_only_paths_that_will_stay(objects):
    texts = {argument for _, argument, _ in pickletools.genops(pickle.dumps(objects)) if isinstance(argument, str)}
    modules = {text for text in texts if text.startswith("embedgpu")}
    assert modules == {"embedgpu", "embedgpu.errors", "embedgpu.model", "embedgpu.sklearn"}


def test_a_released_estimator_can_be_cloned_and_fitted_again(objects):
    assert not hasattr(objects["classifier"], "predict_proba")
    for name in ("classifier", "transformer"):
        assert clone(objects[name]).get_params() == objects[name].get_params()
        objects[name].fit(["a b", "c d"] * 5, [0, 1] * 5)
    assert objects["classifier"].predict_proba(["a"]).shape == (1, 2)
