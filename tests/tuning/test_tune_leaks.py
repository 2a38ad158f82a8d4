"""What `tune` must not leak: held-out examples into training, and the user's paths into what it stores."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import topic_lines
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import embedgpu
from embedgpu.evaluation.splits import draw_groups, linked

SMALL = {"dim": 16, "bucket": 20_000, "thread": 1}


@pytest.mark.parametrize("seed", range(5))
def test_lines_that_share_any_key_are_held_out_together(seed):
    generator = np.random.default_rng(seed)
    first, second = generator.integers(700, size=(2, 500))
    groups = linked(first, second)
    components = connected_components(coo_array((np.ones(500), (first, 700 + second)), (1400, 1400)))[1][first]
    np.testing.assert_array_equal(groups[:, None] == groups, components[:, None] == components)
    is_held = draw_groups(groups, 100, seed)
    assert is_held.sum() == 100 and not set(groups[is_held]) & set(groups[~is_held])


def test_a_very_common_text_stays_in_training():
    groups = np.append(np.zeros(190, int), np.arange(1, 811))
    assert all(not draw_groups(groups, 200, seed)[0] for seed in range(20))


def random_texts(count=300):
    generator = np.random.default_rng(0)
    return [[f"w{word}" for word in generator.integers(3000, size=8)] for _ in range(count)], generator


COPIES = {
    "equal": lambda words, copy: words,
    "in another order": lambda words, copy: np.roll(words, copy),
    "in another case": lambda words, copy: [words[copy].upper() if word == words[copy] else word for word in words],
}


@pytest.mark.parametrize("objective", ["starspace", "supervised"])
@pytest.mark.parametrize("spelling", COPIES)
def test_copies_of_texts_with_random_labels_score_as_chance(objective, spelling):
    texts, generator = random_texts()
    labels = generator.integers(4, size=len(texts)).tolist()
    copies = [" ".join(COPIES[spelling](words, copy)) for copy in range(3) for words in texts]
    labels = labels * 2 + [[label, 4] for label in labels]
    assert embedgpu.tune(copies, labels, objective=objective, trials=3, **SMALL).tuning.score < 0.55


def test_copies_of_random_facts_and_histories_score_as_chance():
    generator = np.random.default_rng(0)
    facts = [
        f"e{head} r{relation % 5} __label__e{tail}" for head, relation, tail in generator.integers(300, size=(400, 3))
    ]
    assert embedgpu.tune(facts * 3, trials=1, dim=64).tuning.score < 0.1
    histories = [generator.choice(1000, 5, replace=False).tolist() for _ in range(300)]
    assert embedgpu.tune(labels=histories + [each[::-1] for each in histories] * 2, trials=1, dim=64).tuning.score < 0.1


def test_texts_that_differ_only_in_the_order_of_their_words_can_be_tuned():
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.permutation([*"abcdef"])) for _ in range(400)]
    labels = ["a b" in text for text in texts]
    assert embedgpu.tune(texts, labels, objective="supervised", trials=1, **SMALL).tuning.score > 0.9


def test_one_input_alone_is_refused():
    with pytest.raises(embedgpu.DataError, match="same input"):
        embedgpu.tune(["a b c"] * 20, [0, 1] * 10, trials=1, **SMALL)


@pytest.fixture
def secret():
    folder = Path("a secret's folder").absolute()
    folder.mkdir()
    (folder / "t.txt").write_text(topic_lines(200, 0))
    embedgpu.supervised(folder / "t.txt", dim=8, output=folder / "start")
    return folder


def test_no_pickle_holds_a_path(secret):
    data, search = secret / "t.txt", {"trials": 1, "dim": 8}
    fasttext = search | {"objective": "supervised", "bucket": 1000}
    (secret / "d.txt").write_text(topic_lines(50, 0, documents=2))
    models = [
        embedgpu.tune(data, model=secret / "m", validation_file=data, init_model=secret / "start.vec", **search),
        embedgpu.tune(data, output=secret / "m", pretrained_vectors=str(secret / "start.vec"), **fasttext),
        embedgpu.tune(data, output=secret / "m", model_size="1M", **fasttext),
        embedgpu.tune(data, model_size="1M", **fasttext),
        embedgpu.tune(data.read_text().splitlines(), init_model=secret / "start.bin", **fasttext),
        embedgpu.tune(secret / "d.txt", file_format="labelDoc", basedoc=secret / "d.txt", **search),
    ]
    for model in models:
        assert "secret" in model.tuning.command
        assert b"secret" not in pickle.dumps([model, model.tuning.trials])
    with pytest.raises(embedgpu.ModelFileError, match="PRETRAINED_VECTORS"):
        embedgpu.supervised(data, **pickle.loads(pickle.dumps(models[1])).tuning.keywords)


def test_no_file_holds_a_path(cli, secret):
    flags = "-trials", "1", "-dim", "8", "-bucket", "1000", "-trialsFile", "out.json"
    cli("tune", "supervised", "-input", str(secret / "t.txt"), "-output", str(secret / "out"), *flags)
    written = [Path("out.json"), *secret.glob("out*")]
    assert len(written) > 1 and not any(b"secret" in path.read_bytes() for path in written)
