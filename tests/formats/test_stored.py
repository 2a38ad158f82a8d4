"""Whatever a release stored opens whole. `stored.py` made the files and recorded their answers, with that release."""

import json
import pickle
from pathlib import Path

import pytest
from stored import answers_of, opened

import embedgpu

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_0_2"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
for name in ("hierarchical.bin", "quantized.ftz", "tuned_quantized.ftz"):
    del ANSWERS[name]["settings"]["lr"]  # These files hold no rate, and the release reported that of `train`.
# scikit-learn warns of any pickle from another of its versions.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_holds(actual, recorded, place="answers"):
    """A later release may know further settings and fields."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_holds(actual[key], value, f"{place}.{key}")
    elif isinstance(recorded, list):
        assert len(actual) == len(recorded), place
        for number, value in enumerate(recorded):
            assert_holds(actual[number], value, f"{place}[{number}]")
    elif isinstance(recorded, float):
        assert actual == pytest.approx(recorded, rel=1e-4, abs=1e-5), place
    else:
        assert (actual, type(actual)) == (recorded, type(recorded)), place


def test_every_file_has_recorded_answers():
    assert {path.name for path in RELEASE.iterdir()} == {*ANSWERS, "answers.json"}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_released_file_gives_its_recorded_answers(name):
    assert_holds(answers_of(opened(RELEASE / name)), ANSWERS[name])


@pytest.mark.parametrize("name", ANSWERS)
def test_what_was_opened_can_be_pickled_whole(name):
    again = pickle.loads(pickle.dumps(opened(RELEASE / name)))
    recorded = ANSWERS[name]
    if isinstance(again, embedgpu.Model) and again.tuning:  # A new pickle leaves the paths out of the command.
        recorded = recorded | {"tuning": {key: value for key, value in recorded["tuning"].items() if key != "command"}}
    assert_holds(answers_of(again), recorded)
