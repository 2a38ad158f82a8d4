"""Small examples of all that embedgpu stores, and what each of them answers.

Run as a script in an empty folder, with a release installed, it writes the fixtures of that release.
"""

import dataclasses
import datetime
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

import embedgpu
from embedgpu import fasttext
from embedgpu.recommend import Recommender
from embedgpu.sklearn import FastTextClassifier, StarSpaceClassifier

TOPICS = {
    "eggs": "Boil egg yolk, poach white omelette",
    "baking": "Bake bread flour, oven dough yeast",
    "tea": "Brew green leaf, kettle cup steep",
}
QUERIES = ["Boil egg egg yolk,", "oven dough", "green kettle bread", "baked eggs!"]
DOCUMENTS = ["egg yolk,", "bread oven", b"green cup"]
SMALL = {"dim": 4, "thread": 1, "device": "cpu"}


def _examples(count=150):
    generator = np.random.default_rng(0)
    labels = [list(TOPICS)[number % 3] for number in range(count)]
    return [" ".join(generator.choice(TOPICS[label].split(), 4)) for label in labels], labels


def _plain(value):
    """As JSON gives it back."""
    return json.loads(json.dumps(value, default=lambda it: it.tolist() if hasattr(it, "tolist") else repr(it)))


def _of_model(model):
    answers = {"words": model.words, "labels": model.labels, "counts": model.counts, "settings": model.settings}
    answers |= {"is_quantized": model.is_quantized, "history": list(map(dataclasses.astuple, model.history))}
    answers |= {"embedded": model.embed(QUERIES), "tuning": model.tuning and dataclasses.asdict(model.tuning)}
    if model.labels:
        found = model.predict(QUERIES[:3], k=2)
        answers |= {"predicted": found.labels, "scores": found.scores}
    return answers


def _of_recommender(model):
    answers = {"users": model.user_ids, "items": model.item_ids, "settings": model.settings}
    answers |= {"user_factors": model.user_factors, "item_factors": model.item_factors}
    answers["recommended"] = model.recommend(model.user_ids[0], N=3)
    if "scone" in model.item_ids.tolist():
        model.add_items({"bun": "bread oven"})
        answers["added"] = model.item_factors[-1]
    return answers


def _of_classifier(estimator):
    return {"classes": estimator.classes_, "probabilities": estimator.predict_proba(QUERIES)}


def opened(path):
    """What a stored file holds. An index needs the model beside it."""
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    if path.suffix == ".npz":
        return Recommender.load(path)
    if path.suffix == ".index":
        model = embedgpu.load(path.with_name("idf.safetensors"))
        return model.predict(QUERIES[:3], k=2, candidates=model.index(path))
    if path.suffix == ".corpus":
        return embedgpu.train(path, deterministic=True, epoch=0, **SMALL)
    return embedgpu.load(path)


def answers_of(thing):
    if isinstance(thing, embedgpu.Model):
        return _plain(_of_model(thing))
    if isinstance(thing, Recommender):
        return _plain(_of_recommender(thing))
    if isinstance(thing, embedgpu.Predictions):
        return _plain({"labels": thing.labels, "scores": thing.scores, "indices": thing.indices})
    if isinstance(thing, embedgpu.Metrics):
        return _plain(dataclasses.asdict(thing))
    if hasattr(thing, "classes_"):
        return _plain(_of_classifier(thing))
    return _plain({"labels": thing.labels, "predicted": thing.predict(QUERIES[0], k=2), "epoch": thing.epoch})


def _keep(thing, name, *endings):
    for ending in endings:
        if ending == ".pickle":
            Path(name + ending).write_bytes(pickle.dumps(thing, protocol=4))
        else:
            thing.save(name + ending)


def _write_models(texts, labels):
    def train(**settings):
        return embedgpu.train(texts, labels=labels, **SMALL, **settings)

    def supervised(**settings):
        return embedgpu.supervised(texts, labels=labels, lr=0.5, **SMALL, **settings)

    rare = train(idf=True, every_item=True)
    _keep(rare, "idf", "", ".safetensors")
    rare.index(DOCUMENTS).save("documents.index")
    _keep(rare.evaluate(texts, labels=labels, k=2), "metrics", ".pickle")
    _keep(train(log_counts=True), "log_counts", ".safetensors")
    _keep(train(tokenizer="words", minn=3, maxn=3, bucket=20), "words_tokenizer", "", ".pickle")
    _keep(train(loss="fullSoftmax", temperature=0.2, dropout_lhs=0.3), "full_softmax", "", ".safetensors")
    _keep(train(loss="softmax", popularity=True), "popularity", "")
    _keep(supervised(loss="hs"), "hierarchical", ".bin", ".safetensors", ".pickle")
    _keep(supervised(tokenizer="words"), "misnamed", ".bin")
    quantized = embedgpu.quantize(supervised(word_ngrams=2, bucket=400), cutoff=280, qnorm=True)
    _keep(quantized, "quantized", ".ftz", ".safetensors", ".pickle")
    _keep(fasttext.train_supervised("train.txt", verbose=0, epoch=7, lr=0.5, **SMALL), "fasttext_module", ".pickle")
    embedgpu.train("train.txt", idf=True, epoch=2, checkpoint="idf.checkpoint", **SMALL)
    prepare = "prepare -trainFile train.txt -logCounts 1 -tokenizer words -output words.corpus"
    subprocess.run([sys.executable, "-m", "embedgpu", *prepare.split()], check=True)


def _write_tuned(texts, labels):
    search = {"trials": 2, "bucket": 50, "epoch": 5, **SMALL}
    _keep(embedgpu.tune(texts, labels, **search), "tuned", "", ".safetensors", ".pickle")
    _keep(embedgpu.tune("train.txt", objective="supervised", **search), "tuned_supervised", ".safetensors", ".pickle")
    search |= {"bucket": 400, "word_ngrams": 2, "model_size": "12K"}
    _keep(embedgpu.tune(texts, labels, objective="supervised", **search), "tuned_quantized", ".ftz", ".pickle")


def _write_recommenders():
    features = {word: text for text in TOPICS.values() for word in text.lower().split()[1:5]}
    items, start = list(features), datetime.datetime(2020, 1, 1)
    rows = [
        (2**62 + user, items[user % 3 * 4 + (user + step) % 4], 1.0 + step, start + datetime.timedelta(user - step))
        for user in range(12)
        for step in range(3)
    ]
    model = Recommender(epoch=5, **SMALL).fit(rows, item_features=features | {"scone": "Bake flour,"})
    _keep(model, "recommender", ".npz", ".pickle")
    pairs = [((user % 5, "shop"), datetime.date(2020, 1, 1 + user % 7)) for user in range(20)]
    _keep(Recommender(epoch=5, **SMALL).fit(pairs), "recommender_any_ids", ".pickle")


def _write_estimators(texts, labels):
    several = np.array([[label == "eggs", label != "tea", label == "tea"] for label in labels], int)
    _keep(StarSpaceClassifier(**SMALL).fit(texts, labels), "starspace_classifier", ".pickle")
    _keep(FastTextClassifier(lr=0.5, **SMALL).fit(texts, labels), "fasttext_classifier", ".pickle")
    _keep(FastTextClassifier(lr=0.5, loss="ova", **SMALL).fit(texts, several), "multilabel_classifier", ".pickle")


if __name__ == "__main__":
    texts, labels = _examples()
    Path("train.txt").write_text(
        "".join(f"{text} __label__{label}\n" for text, label in zip(texts, labels, strict=True))
    )
    _write_models(texts, labels)
    _write_tuned(texts, labels)
    _write_recommenders()
    _write_estimators(texts, labels)
    Path("train.txt").unlink()
    lines = [f"{json.dumps(path.name)}: {json.dumps(answers_of(opened(path)))}" for path in sorted(Path().iterdir())]
    Path("answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
