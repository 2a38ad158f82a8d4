"""Draw further settings, and print each with its peer's score as a line for `settings.jsonl`."""

import argparse
import random
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean

from benchmarks.derived import derive
from benchmarks.sweep.setting import Setting
from embedgpu import ModelFileError

Choices = Mapping[str, Sequence[object]]  # The empty flag stands for choices that are several flags.
_FASTTEXT_THREADS = 10  # With fewer, it leaves part of its initial weights at 0.
_STEP: Choices = {
    "lr": (0.01, 0.05, 0.1, 0.2),
    "adagrad": ("true", "false"),
    "dim": (16, 48, 100),
    "negSearchLimit": (5, 10, 30),
    "": (
        "-similarity cosine -maxNegSamples 3 -margin 0.05",
        "-similarity cosine -maxNegSamples 10 -margin 0.2",
        "-similarity dot -maxNegSamples 3 -margin 0.2",
        "-similarity dot -maxNegSamples 50 -margin 0.05",
        "-loss softmax -similarity dot -norm 1",
        "-loss softmax -similarity dot -norm 10",
    ),
}
_WINDOWS: Choices = {
    "lr": (0.025, 0.05, 0.1, 0.25),
    "dim": (32, 64),
    "epoch": (1, 2),
    "ws": (2, 5),
    "neg": (2, 5, 10, 25),
    "t": (1e-5, 1e-4, 1e-3),
    "": ("-minn 0 -maxn 0", "-minn 0 -maxn 0", "-minn 4 -maxn 5 -bucket 200000"),
}
_TREE: Choices = {
    "lr": (0.1, 0.5, 1.0),
    "dim": (16, 50, 100),
    "epoch": (5, 25),
    "": ("-minCount 1", "-wordNgrams 2 -bucket 200000", "-minn 2 -maxn 4 -bucket 200000"),
}
_TREE_OF_WORDS: Choices = {flag: values for flag, values in _WINDOWS.items() if flag != "neg"}
_SHORT: Choices = {**_STEP, "epoch": (5, 10, 20)}
_LONG: Choices = {**_STEP, "epoch": (20, 50)}
_DROPOUT: Choices = {**_SHORT, "dropoutLHS": (0, 0.2, 0.5), "dropoutRHS": (0.3, 0.8)}
_NGRAMS: Choices = {**_SHORT, "ngrams": (2, 3), "bucket": (20_000, 200_000)}
_DOCUMENTS = "-fileFormat labelDoc -minCount 5 -trainMode"
# Each family has what its settings share, what is drawn, and how many settings it gets.
_BY_MODE = (
    (Setting("train", "wiki_docs", "hit@10", f"{_DOCUMENTS} 2", "basedoc.txt"), _DROPOUT, 4),
    (Setting("train", "wiki_docs", "hit@10", f"{_DOCUMENTS} 3", "basedoc_tm3.txt"), _LONG, 3),
    (Setting("train", "lastfm", "hit@50", "-label A -trainMode 3"), {**_STEP, "epoch": (100, 400)}, 3),
    (Setting("train", "squad_dev", "hit@10", "-fileFormat labelDoc -trainMode 4", "basedoc.txt"), _SHORT, 3),
    (Setting("train", "wiki_docs", "similarity", "-trainMode 5 -minCount 5 -epoch 1"), {**_STEP, "ws": (2, 5)}, 4),
    (Setting("train", "digits", "hit@1", "-useWeight true"), _LONG, 3),
    (Setting("train", "clinc150_weighted", "hit@1", "-useWeight true"), _SHORT, 4),
    (Setting("train", "squad_dev", "hit@10", "-fileFormat labelDoc", "basedoc.txt"), _DROPOUT, 4),
    (Setting("train", "clinc150", "hit@1", ""), _NGRAMS, 3),
    (Setting("train", "ag_news_subset", "hit@1", ""), _NGRAMS, 2),
    (Setting("skipgram", "wiki_docs", "similarity", ""), _WINDOWS, 6),
    (Setting("cbow", "wiki_docs", "similarity", ""), _WINDOWS, 6),
    (Setting("supervised", "cooking", "P@1", "-loss hs"), _TREE, 3),
    (Setting("supervised", "clinc150", "P@1", "-loss hs"), _TREE, 3),
    (Setting("supervised", "langid75", "P@1", "-loss hs"), _TREE, 2),
    (Setting("supervised", "ag_news_subset", "P@1", "-loss hs"), _TREE, 2),
    (Setting("skipgram", "wiki_docs", "similarity", "-loss hs"), _TREE_OF_WORDS, 2),
    (Setting("cbow", "wiki_docs", "similarity", "-loss hs"), _TREE_OF_WORDS, 2),
)
_CLASSIFIER: Choices = {
    "lr": (0.05, 0.1, 0.2, 0.5, 1.0),
    "dim": (16, 50),
    "epoch": (5, 10, 25),
    "": ("-wordNgrams 1", "-wordNgrams 2 -bucket 200000"),
}
_SAMPLING_CLASSIFIER: Choices = {**_CLASSIFIER, "neg": (5, 20, 100)}
# Scoring every one of many labels takes fastText minutes for an epoch.
_BRIEF_CLASSIFIER: Choices = {**_CLASSIFIER, "dim": (16, 32), "epoch": (5, 10)}
_BRIEFEST_CLASSIFIER: Choices = {**_CLASSIFIER, "lr": (0.1, 0.2), "dim": (16,), "epoch": (2,)}
_SPARSE_SOFTMAX: Choices = {
    "lr": (0.05, 0.1, 0.2),
    "dim": (16, 48),
    "epoch": (5, 10),
    "negSearchLimit": (10, 30),
    "norm": (1, 10),
}
_SGD_SOFTMAX = "-loss softmax -similarity dot -adagrad false"
# Two data sets for each of about 10, 200, 2,000 and 15,000 labels. All the second ones have several labels a line.
_FEW_LABELS = (("langid_top10", "P@1"), ("cooking_top10", "P@1"), ("clinc150", "P@1"), ("bibtex", "P@1"))
_MANY_LABELS = (
    ("codex_s_lines", "R@10"),
    ("movielens_lines", "P@10"),
    ("fb15k237_lines", "R@10"),
    ("beauty_lines", "R@100"),
)
_BY_NUMBER_OF_LABELS = (
    *(
        (Setting("supervised", data, metric, f"-loss {loss}"), choices, 2)
        for data, metric in _FEW_LABELS + _MANY_LABELS
        for loss, choices in (("ns", _SAMPLING_CLASSIFIER), ("hs", _CLASSIFIER))
    ),
    *(
        (Setting("supervised", data, metric, f"-loss {loss}"), choices, 2)
        for sets, choices in ((_FEW_LABELS, _CLASSIFIER), (_MANY_LABELS, _BRIEF_CLASSIFIER))
        for data, metric in sets
        for loss in ("softmax", "ova")
        if data != "fb15k237_lines"
    ),
    *(
        (Setting("supervised", "fb15k237_lines", "R@10", f"-loss {loss}"), _BRIEFEST_CLASSIFIER, 1)
        for loss in ("softmax", "ova")
    ),
    (Setting("train", "fb15k237_lines", "hit@10", _SGD_SOFTMAX), _SPARSE_SOFTMAX, 4),
)
FAMILIES = {"modes": _BY_MODE, "labels": _BY_NUMBER_OF_LABELS}


def drawn(families: str, seed: int) -> list[Setting]:
    generator, settings = random.Random(seed), []
    for family, choices, count in FAMILIES[families]:
        for _ in range(count):
            words = [f"-{flag} {generator.choice(values)}".removeprefix("- ") for flag, values in choices.items()]
            settings.append(family._replace(flags=" ".join([family.flags, *words]).strip()))
    return settings


def _peer_score(setting: Setting, data: Path, binary: Path, run_number: int) -> float:
    """A run that diverges scores 0, and is left out: any model would beat it."""
    with tempfile.TemporaryDirectory() as folder:
        text, model = data / setting.data / "train.txt", Path(folder, "model.bin")
        own: tuple[object, ...]
        if setting.command == "train":  # One worker, and the thread that caps rows.
            own = "-trainFile", text, "-model", model, "-thread", 2
        else:
            seed = _FASTTEXT_THREADS * run_number  # Each thread adds its number to it.
            own = "-input", text, "-output", model.with_suffix(""), "-thread", _FASTTEXT_THREADS, "-seed", seed
        command = [binary, setting.command, *own, *setting.flags.split()]
        run = subprocess.run(list(map(str, command)), capture_output=True, timeout=1800)
        if run.returncode and b"NaN" not in run.stderr:
            raise RuntimeError(f"{command} failed: {run.stderr[-2000:]!r}")
        try:
            return setting.score(data, model)
        except ModelFileError:  # StarSpace saves NaN without a word.
            return 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep.draw", description=__doc__)
    parser.add_argument("data", type=Path)
    peers = parser.add_mutually_exclusive_group(required=True)
    peers.add_argument("--starspace", type=Path, help="its binary")
    peers.add_argument("--fasttext", type=Path, help="its binary")
    parser.add_argument("--families", choices=FAMILIES, default="modes", help="what the settings are to cover")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=2, help="of the peer, for each setting")
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--only", default="", help="text that a setting's flags must hold")
    options = parser.parse_args()
    derive(options.data)
    uses_starspace = options.starspace is not None
    settings = [each for each in drawn(options.families, options.seed) if (each.command == "train") == uses_starspace]
    settings = [each for each in settings if options.only in each.flags]
    with ProcessPoolExecutor(options.at_once) as pool:
        binary = options.starspace or options.fasttext
        runs = [
            [pool.submit(_peer_score, each, options.data, binary, number) for number in range(options.runs)]
            for each in settings
        ]
        for setting, own in zip(settings, runs, strict=True):
            scores = [round(run.result(), 4) for run in own]
            print(f"the peer's runs scored {scores}", file=sys.stderr)
            scores = [score for score in scores if score > 0]
            if not scores:
                continue
            print(setting._replace(peer=round(mean(scores), 4)).line, flush=True)


if __name__ == "__main__":
    main()
