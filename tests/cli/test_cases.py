"""Every recorded run of StarSpace, under the rule that its case names."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import CASES, assert_same_but_for_rounding, bag, lines_of, load, metrics_of, symbols

from embedgpu.cli import flags
from embedgpu.config.settings import only_settings
from embedgpu.core.corpus import Bags
from embedgpu.evaluation.evaluator import Conditions, Evaluator, Rule
from embedgpu.evaluation.unknowns import Pairs
from embedgpu.formats import files
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.predictor import Predictor
from embedgpu.text.inputs import TextInput
from embedgpu.text.source import Source

Q8_CORRECTED = {"epoch": 6, "batch_size": 9}


def runs(*rules):
    found = [
        (path.parent, run) for path in sorted(CASES.glob("*/case.json")) for run in json.loads(path.read_text())["runs"]
    ]
    chosen = [pytest.param(case, run, id=f"{case.name}/{run['id']}") for case, run in found if run["compare"] in rules]
    return pytest.mark.parametrize(("case", "run"), chosen)


@pytest.fixture
def execute(case, run, cli, folder):
    shutil.copytree(case, folder, dirs_exist_ok=True)

    def execute(device, *more):
        for name in run.get("writes", ()):
            Path(name).unlink(missing_ok=True)
        words = run["args"] if run["program"] == "starspace" else [run["program"], *run["args"]]
        stdin = (case / run["stdin"]).read_bytes() if "stdin" in run else b""
        return cli(*words, *more, "-device", device, stdin=stdin, expect=run.get("right", {}).get("exit", run["exit"]))

    return execute


def given_in(run):
    return only_settings(flags.parse(run["args"][1:]).given)


def splits(bags, mode):
    """Every (input, answer) that a line can give."""
    words, *items = bags
    for i, item in enumerate(items):
        others = items[:i] + items[i + 1 :]
        rest = [feature for other in others for feature in other]
        yield from {
            0: [(words, item)],
            1: [(words + rest, item)],
            2: [(words + item, rest)],
            3: [(words + item, other) for other in others],
            4: [(words + item, others[0])] if i == 0 and others else [],
        }[mode]


def mean_rank_over_all_draws(model, test_file):
    candidates = Candidates.of(model, "basedoc.txt" if model.settings.label_doc else None).bags
    rivals = [bag(candidates, spans) for spans in candidates.spans]
    vectors = np.array([reference.project(model.tables.rhs, rival, model.settings) for rival in rivals])

    def rank(left, right):
        query = reference.project(model.tables.lhs, left, model.settings)
        competing = [rival != right if model.settings.label_doc else rival[0][0] != right[0][0] for rival in rivals]
        return 1 + np.sum(
            vectors[competing] @ query > reference.project(model.tables.rhs, right, model.settings) @ query
        )

    lines = lines_of(TextInput(Source.single(test_file)).examples_for(model))
    return np.mean([np.mean([rank(*pair) for pair in splits(line, model.settings.train_mode)]) for line in lines])


def share_with_nearest_in_group(model):
    groups = {
        word: number
        for number, line in enumerate(Path("groups.txt").read_bytes().splitlines())
        for word in line.split()
    }
    names, unit = symbols(model), model.tables.lhs / np.linalg.norm(model.tables.lhs, axis=1, keepdims=True)
    nearest = (unit @ unit.T - 3 * np.eye(len(unit))).argmax(axis=1)
    return np.mean(
        [groups.get(names[nearest[row]]) == groups[name] for row, name in enumerate(names) if name in groups]
    )


def entries(model):
    return {
        (name, count, row >= model.dictionary.word_count)
        for row, (name, count) in enumerate(zip(symbols(model), model.dictionary.counts, strict=True))
    }


@runs("train", "steps")
def test_train(case, run, execute, device):
    before = set(Path().iterdir()) - set(map(Path, run["writes"]))
    result = execute(device)
    assert {path.name for path in set(Path().iterdir()) - before} == set(run["writes"])
    given = given_in(run)
    ours, theirs = files.load(given["model"], {}), files.load(case / given["model"], {})
    corrected = Q8_CORRECTED if "Q8" in run["wrong"] else {}
    assert ours.stored.items() >= (theirs.stored | corrected).items()
    assert symbols(load(given["model"] + ".tsv", label=ours.stored["label"])) == symbols(ours.model)
    if "dictionary" in run.get("right", {}):
        expected = {tuple(line.split(b"\t")) for line in (case / run["right"]["dictionary"]).read_bytes().splitlines()}
        assert {(name, b"%d" % count) for name, count, _ in entries(ours.model)} == expected
    else:
        assert entries(ours.model) == entries(theirs.model)
        assert list(ours.model.dictionary.counts) == list(theirs.model.dictionary.counts)
        assert ours.model.dictionary.token_count == theirs.model.dictionary.token_count
        assert ours.model.tables.values.shape == theirs.model.tables.values.shape

    def masked(stdout):
        stdout = re.sub(rb"(error ?: )\S+", rb"\1#", stdout)
        if "Q13" in run["wrong"]:  # The first line's label is no longer hidden by the byte order mark.
            stdout = stdout.replace(b"loaded : 114", b"loaded : 115")
        if corrected:
            stdout = re.sub(rb"(epoch: |batchSize: |Training epoch 0: \S+ )\S+", rb"\1#", stdout)
        if corrected or "validation_file" in given:
            stdout = re.sub(rb"(?s)Training epoch 1:.*?(?=Saving)", b"", stdout)
        return stdout

    assert masked(result.out) == masked((case / run["stdout"]).read_bytes())
    if quality := run.get("quality"):
        if "at_least" in quality:
            assert share_with_nearest_in_group(ours.model) >= quality["at_least"]
        else:
            test_file = re.search(r"\S+\.txt", quality["measure"])[0]
            # On so few lines, one seed in 300 misses by chance. As in the benchmarks, the median of three counts.
            ranks = [mean_rank_over_all_draws(ours.model, test_file)]
            for seed in (1, 2):
                execute(device, "-seed", seed)
                ranks.append(mean_rank_over_all_draws(files.load(given["model"], {}).model, test_file))
            assert np.median(ranks) <= quality["at_most"]


def without_doubling(stdout):
    """Q1: StarSpace counts the base documents twice."""
    counts = re.findall(rb"Finished loading \d+", stdout)
    return stdout.replace(counts[-1], counts[0]) if counts else stdout


def assert_same_preamble(actual, case, run):
    recorded = without_doubling((case / run["stdout"]).read_bytes())
    assert actual.partition(b"hit@1:")[0] == recorded.partition(b"hit@1:")[0]


@runs("test")
def test_test(case, run, execute, device):
    result = execute(device)
    assert metrics_of(result.out) == pytest.approx(run["right"]["metrics"], rel=1e-5, abs=1e-5)
    assert_same_preamble(result.out, case, run)
    assert_same_but_for_rounding(Path(run["writes"][0]).read_bytes(), (case / run["right"]["predictions"]).read_bytes())


def recorded_spans(corpus, model, recorded):
    """For each line, the spans of the pair that StarSpace printed."""
    names, mode = symbols(model), model.settings.train_mode
    printed = re.findall(rb"LHS:\n(.*)\nRHS: \n(.*)\n", recorded)
    for line, texts in enumerate(printed):
        edges = corpus.bag_starts[corpus.line_starts[line] : corpus.line_starts[line + 1] + 1].tolist()
        items, words = list(itertools.pairwise(edges[1:])), (edges[0], edges[1])
        options = {
            0: [((*words, 0, 0), (a, b, 0, 0)) for a, b in items],
            1: [((edges[0], a, b, edges[-1]), (a, b, 0, 0)) for a, b in items],
            2: [((*words, a, b), (edges[1], a, b, edges[-1])) for a, b in items],
            3: [((*words, *item), (*other, 0, 0)) for item in items for other in items if other != item],
        }[mode]
        yield next(
            pair for pair in options
            if tuple(b"".join(names[row] + b" " for row, _ in bag(corpus, spans)) for spans in pair) == texts
        )  # fmt: skip


@runs("test-random")
def test_test_with_random_pairs(case, run, execute, device):
    result, right = execute(device), run["right"]
    metrics = metrics_of(result.out)
    for name, spread in right["over_all_draws"].items():
        assert abs(metrics[name] - spread["mean"]) <= 4 * spread["sd"] + 2 / metrics["examples"]
    assert_same_preamble(result.out, case, run)

    given = flags.parse(run["args"][1:]).given
    model = files.load(given["model"], only_settings(given) | {"device": device}).model
    corpus = TextInput(Source.single(given["test_file"])).examples_for(model)
    spans = np.array(list(recorded_spans(corpus, model, (case / run["writes"][0]).read_bytes())))
    inputs, answers = (Bags(corpus.tokens, corpus.weights, spans[:, side].copy()) for side in range(2))
    conditions = Conditions(given.get("k", 5), exclude_lhs=given.get("exclude_lhs", False))
    candidates = Candidates.of(model, given.get("basedoc"))
    with Path("replayed.txt").open("wb") as file:
        evaluator = Evaluator(Predictor(model), model, candidates, [Rule.STARSPACE], conditions, file=file)
        ranks = evaluator.add_as_starspace(Pairs(corpus, inputs, answers))
    assert ranks.tolist() == right["ranks_for_recorded_draws"]
    assert_same_but_for_rounding(Path("replayed.txt").read_bytes(), (case / right["predictions"]).read_bytes())


@runs("results")
def test_utility(case, run, execute, device):
    out, expected = execute(device).out, (case / run["right"]["results"]).read_bytes()
    lines = out.split(b"\n")
    loading = len(lines) - len(expected.split(b"\n"))
    assert_same_but_for_rounding(b"\n".join(lines[loading:]), expected)
    if run["exit"] == 0:
        assert lines[:loading] == without_doubling((case / run["stdout"]).read_bytes()).split(b"\n")[:loading]


@runs("error")
def test_error(case, run, execute):
    assert "embedgpu: error: " in execute("cpu").err
