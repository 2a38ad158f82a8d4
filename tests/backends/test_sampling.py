from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from draws import cpu_draws, fasttext_tile_of, gpu_draws, tile_of
from helpers import bag, lines_of, read, symbols, topic_lines

from embedgpu.config.fasttext import settings_for
from embedgpu.planning.job import plan_job
from embedgpu.planning.lexicon import Lexicon
from embedgpu.planning.sampling import Sampler


def epoch_of(text, epoch=0, tile=7, **settings):
    """An epoch's pairs and negatives, as strings."""
    model, corpus = read(text, **settings)
    sampler, names = Sampler.of(corpus, model.settings, tile, Lexicon.of(model)), symbols(model)

    def spell(features):
        return "".join(names[row].decode() for row, _ in features).replace("#", "")

    pairs, negatives = [], []
    for number in range(epoch * sampler.tiles, (epoch + 1) * sampler.tiles):
        some_pairs, some_negatives, _ = tile_of(sampler, number, model.settings)
        pairs += [(spell(left), spell(right)) for left, right in some_pairs if right]
        negatives += map(spell, some_negatives)
    return pairs, negatives


@pytest.mark.parametrize(
    ("mode", "pairs", "negatives"),
    [
        (0, "w-A w-B w-C", "A B C"),
        (1, "wBC-A wAC-B wAB-C", "A B C"),
        (2, "wA-BC wB-AC wC-AB", "AB AC BC"),
        (3, "wA-B wA-C wB-A wB-C wC-A wC-B", "A B C"),
        (4, "wA-B", "A B C"),
    ],
)
def test_modes_draw_their_pairs_uniformly(mode, pairs, negatives):
    drawn_pairs, drawn_negatives = epoch_of("#A w #B #C\n" * 1200, train_mode=mode, label="#")
    for drawn, expected in ((map("-".join, drawn_pairs), pairs.split()), (drawn_negatives, negatives.split())):
        counts = Counter(drawn)
        assert set(counts) == set(expected)
        assert min(counts.values()) > 0.8 * counts.total() / len(expected)


@pytest.mark.parametrize("lines", [1, 2, 17, 64, 65, 1000])
def test_an_epoch_visits_each_line_once_in_a_new_order(lines):
    text = "".join(f"w{i} #a\n" for i in range(lines))
    first, second = (epoch_of(text, epoch, label="#")[0] for epoch in range(2))
    assert sorted(first) == sorted(second) == sorted((f"w{i}", "a") for i in range(lines))
    assert first != second or lines < 3


@pytest.mark.parametrize(
    ("mode", "pairs"),
    [(0, "v-A v-B w-C w-D w-E"), (1, "vB-A vA-B wDE-C wCE-D wCD-E"), (2, "vA-B vB-A wC-DE wD-CE wE-CD")],
)
def test_an_epoch_can_visit_every_item_once(mode, pairs):
    drawn, _ = epoch_of("v #A #B\nw #C #D #E\n" * 9, train_mode=mode, label="#", every_item=True)
    assert Counter(map("-".join, drawn)) == dict.fromkeys(pairs.split(), 9)


def test_popularity_draws_labels_by_the_roots_of_their_counts():
    _, negatives = epoch_of("w #A\n" * 900 + "w #B\n" * 100, label="#", loss="softmax", popularity=True)
    assert negatives.count("A") / negatives.count("B") == pytest.approx(3, rel=0.1)


def test_popularity_gives_a_label_changing_rivals():
    """Steps of the golden ratio would follow each label with one of two others, which makes worse recommenders."""
    text = "".join(f"w #{i % 50}\n" for i in range(1000))
    _, negatives = epoch_of(text, label="#", loss="softmax", popularity=True)
    assert len({after for label, after in pairwise(negatives) if label == "0"}) > 30


def test_shuffling_leaves_no_trace_of_file_order():
    order = [int(left[1:]) for left, _ in epoch_of("".join(f"w{i} #a\n" for i in range(5000)), label="#")[0]]
    assert abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_word_examples_cover_each_position_with_its_window():
    pairs, negatives = epoch_of("a b c d e f\nx\n#only\ny z\n", train_mode=5, ws=2, label="#")
    expected = ["b-a", "ac-b", "abd-c", "bce-d", "cdf-e", "de-f", "-x", "z-y", "y-z"]
    assert sorted(map("-".join, pairs)) == sorted(expected)
    assert set(negatives) <= set("abcdefxyz")


def test_word_windows_stay_inside_a_document():
    pairs, _ = epoch_of("a b\tc d e f\n" * 400, train_mode=5, file_format="labelDoc")
    counts = Counter(map("-".join, pairs))
    assert set(counts) == {"b-a", "a-b", "def-c", "cef-d", "cdf-e", "cde-f"}
    assert counts.total() == 1200
    assert min(counts.values()) > 160


def test_train_word_adds_word_examples_to_the_pairs():
    pairs, _ = epoch_of("a b #X\n" * 30, train_word=True, label="#")
    assert Counter(map("-".join, pairs)) == {"ab-X": 30, "a-b": 30, "b-a": 30}


def test_dropout_keeps_its_share():
    pairs, negatives = epoch_of(
        ("a " * 50 + "\t" + "b " * 50 + "\n") * 200, file_format="labelDoc", dropout_lhs=0.2, dropout_rhs=0.7
    )
    sizes = np.mean([(len(left), len(right)) for left, right in pairs], axis=0)
    assert [*sizes, np.mean(list(map(len, negatives)))] == pytest.approx([40, 15, 15], abs=0.7)


WAYS_TO_DRAW = [
    {"train_mode": mode, "file_format": file_format, "train_word": True, "every_item": every_item}
    for mode in range(6)
    for file_format in ("fastText", "labelDoc")
    for every_item in ([False, True] if mode < 4 else [False])
] + [{"train_mode": mode, "loss": "softmax", "popularity": True} for mode in (0, 1, 3, 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS_TO_DRAW, ids=lambda way: "-".join(map(str, way.values())))
def test_both_backends_draw_alike(way):
    documents = 4 * (way.get("file_format") == "labelDoc")
    text = "".join(topic_lines(15, way["train_mode"], labels=count, documents=documents) for count in (2, 5, 3))
    model, corpus = read(text, **way, seed=2**63 + 5)
    sampler = Sampler.of(corpus, model.settings, 13, Lexicon.of(model))
    assert lines_of(corpus)
    for number in [*range(2 * sampler.tiles), 2**33]:
        on_cpu, on_gpu = cpu_draws(sampler, number), gpu_draws(sampler, number)
        for index, (expected, actual) in enumerate(zip(on_cpu.spans, on_gpu.spans, strict=True)):
            assert bag(corpus, actual) == bag(corpus, expected)
            if bag(corpus, expected):
                assert (actual[0], on_gpu.dropout_keys[index]) == (expected[0], on_cpu.dropout_keys[index])


@pytest.mark.gpu
@pytest.mark.parametrize("loss", ["ns", "ova"])
@pytest.mark.parametrize("objective", ["supervised", "skipgram", "cbow"])
def test_both_backends_draw_alike_for_fasttext(objective, loss):
    options = {"loss": loss, "min_count": 1, "maxn": 0} | ({} if objective == "supervised" else {"t": 0.01})
    model, corpus = read(topic_lines(45, 0, labels=3, length=20), **settings_for(objective, options))
    sampler = plan_job(model, corpus).sampler(corpus, 13)
    for number in range(2 * sampler.tiles):
        draws = cpu_draws(sampler, number), gpu_draws(sampler, number)
        on_cpu, on_gpu = ([[*range(a, b), *range(c, d)] for a, b, c, d in each.spans] for each in draws)
        assert on_cpu == on_gpu and any(on_cpu)


def test_any_stretch_of_tiles_gives_each_output_its_share_of_the_negatives():
    """Independent draws would miss that share by about its square root, which is 4."""
    text = "".join(f"w __label__{i % 100}\n" for i in range(4000))
    model, corpus = read(text, **settings_for("supervised", {"loss": "ns"}))
    sampler = plan_job(model, corpus).sampler(corpus, 8)
    for first in (0, 333):
        rows = [row for tile in range(first, first + 100) for row in fasttext_tile_of(sampler, tile, 0)[1]]
        counts = np.unique(rows, return_counts=True)[1]
        assert len(counts) == 100 and np.abs(counts - 16).max() <= 2
