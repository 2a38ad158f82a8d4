"""The folders of model2vec and of sentence-transformers' static models: loading them, and writing one."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from pretrained import (
    AWKWARD,
    SENTENCES,
    means,
    modules,
    random_rows,
    tiny_tokenizer,
    tokenizers,
    unknown_id,
    write_folder,
)
from safetensors.numpy import load_file

import embedgpu

TEXTS = (SENTENCES + AWKWARD) * 4  # More than take the shortcut.
KINDS = ["uncased", "bytes", "unigram"]


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def as_model2vec_reads(tokenizer, text, max_length):
    characters = max_length and max_length * int(np.median(list(map(len, tokenizer.get_vocab()))))
    return [each for each in ids_of(tokenizer, text[:characters])[:max_length] if each != unknown_id(tokenizer)]


def model2vec_folder(path="theirs", kind="uncased", **config):
    tokenizer = tiny_tokenizer(kind)
    files = {"config.json": config, "modules.json": modules("StaticEmbedding")}
    return write_folder(path, tokenizer, {"embeddings": random_rows(tokenizer)}, files)


def assert_embeds(model, expected, texts=TEXTS):
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose([model.embed(text, device="cpu")[0] for text in texts], expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "config", [{}, {"normalize": True, "max_length": None}, {"normalize": False, "max_length": 20}], ids=str
)
def test_a_model2vec_folder_drops_unknown_tokens_and_cuts_long_texts(kind, config, device):
    tokenizer = tiny_tokenizer(kind)
    rows = random_rows(tokenizer)
    model = embedgpu.load(write_folder("m", tokenizer, {"embeddings": rows}, {"config.json": config}), device=device)
    lists = [as_model2vec_reads(tokenizer, text, config.get("max_length", 512)) for text in TEXTS]
    assert_embeds(model, means(rows, lists, config.get("normalize")))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_mappings_weights_and_element_types(dtype):
    tokenizer, generator = tiny_tokenizer("uncased"), np.random.default_rng(0)
    size = tokenizer.get_vocab_size()
    rows, mapping = (30 * random_rows(tokenizer)[:20]).astype(dtype), generator.integers(0, 20, size)
    tensors = {"embeddings": rows, "mapping": mapping, "weights": generator.random(size)}
    model = embedgpu.load(write_folder("m", tokenizer, tensors, {"config.json": {}}))
    lists = [as_model2vec_reads(tokenizer, text, 512) for text in TEXTS]
    assert_embeds(model, means(rows[mapping] * tensors["weights"][:, None], lists, normalize=False))


def test_bfloat16():
    tokenizer = tiny_tokenizer("uncased")
    halves = (random_rows(tokenizer).view(np.uint32) >> 16).astype(np.uint16)
    path = Path(write_folder("m", tokenizer, {"embeddings": halves}, {"config.json": {}}), "model.safetensors")
    path.write_bytes(path.read_bytes().replace(b'"dtype":"U16","shape":[', b'"dtype":"BF16","shape":[', 1))
    content = bytearray(path.read_bytes())
    content[0] += 1  # The header is a byte longer.
    path.write_bytes(content)
    np.testing.assert_allclose(embedgpu.load("m").lhs_table, random_rows(tokenizer), rtol=2**-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("steps", "subfolder", "max_length"), [((), "0_StaticEmbedding", 0), (("Normalize",), "", 9)])
def test_sentence_transformers_count_unknown_tokens_and_obey_the_tokenizers_limit(
    kind, steps, subfolder, max_length, device
):
    tokenizer = tiny_tokenizer(kind)
    if max_length:
        tokenizer.enable_truncation(max_length)
    rows, files = random_rows(tokenizer), {"modules.json": modules("StaticEmbedding", *steps, first_path=subfolder)}
    model = embedgpu.load(write_folder("m", tokenizer, {"embedding.weight": rows}, files, subfolder), device=device)
    assert_embeds(model, means(rows, [ids_of(tokenizer, text) for text in TEXTS], normalize=bool(steps)))


def test_a_label_prefix_that_pieces_start_with_loses_none_of_them():
    model = embedgpu.load(model2vec_folder(max_length=None, normalize=True))
    with_prefix = embedgpu.load("theirs", label="#")
    assert_embeds(with_prefix, model.embed(TEXTS))
    with_prefix.save("again", format="model2vec")
    assert_embeds(embedgpu.load("again"), model.embed(TEXTS))
    for start in "theirs", model:
        tagger = embedgpu.train(["#a the jumping fox"], label="#", init_model=start, epoch=0)
        assert (tagger.labels, len(tagger.words)) == (("#a",), len(model.words))
        assert_embeds(tagger, model.embed(SENTENCES[:-1]), SENTENCES[:-1])


def test_encode_has_the_shapes_of_other_sentence_encoders():
    model = embedgpu.load(model2vec_folder())
    np.testing.assert_array_equal(model.encode(SENTENCES), model.embed(SENTENCES))
    np.testing.assert_array_equal(model.encode(SENTENCES[0]), model.embed(SENTENCES)[0], strict=True)


def test_vectors_that_are_not_normalised_are_still_ranked_by_cosine(device):
    model = embedgpu.load(model2vec_folder(normalize=False), device=device)
    found = model.predict(SENTENCES, k=1, candidates=SENTENCES)
    assert found.labels[:, 0].tolist() == SENTENCES
    np.testing.assert_allclose(found.scores, 1, atol=1e-3)


@pytest.mark.gpu
def test_vectors_that_stay_on_the_gpu_are_the_same():
    model = embedgpu.load(model2vec_folder(normalize=False))
    np.testing.assert_allclose(model.embed(TEXTS, on_gpu=True).get(), model.embed(TEXTS, device="cpu"), atol=1e-5)


def test_our_own_file_and_the_commands_keep_their_rules(cli):
    model = embedgpu.load(model2vec_folder(max_length=20))
    Path("texts.txt").write_text("\n".join(SENTENCES))
    cli("export theirs ours.safetensors")
    cli("export ours.safetensors again -format model2vec")
    cli("embed theirs texts.txt -output vectors.npy")
    np.testing.assert_allclose(np.load("vectors.npy"), model.embed(SENTENCES), atol=1e-6)
    assert_embeds(embedgpu.load("ours.safetensors"), model.embed(TEXTS))
    assert_embeds(embedgpu.load("again"), model.embed(TEXTS))
    assert b"model2vec" in cli("info theirs").out


@pytest.mark.parametrize(
    "command",
    [
        "export theirs theirs/model.safetensors",
        "export theirs theirs -format model2vec",
        "embed theirs texts.txt -output theirs/model.safetensors",
        "index theirs texts.txt -output theirs/model.safetensors",
        "predict theirs texts.txt -basedoc texts.txt -output theirs/config.json",
        "train -trainFile texts.txt -initModel theirs -model theirs/model.safetensors",
        "train -trainFile texts.txt -tokenizer theirs -model theirs/model.safetensors",
        "distill texts.txt -teacher theirs -model theirs/model.safetensors",
    ],
)
def test_no_command_replaces_a_file_of_the_folder_that_it_reads(command, cli):
    before = {path: path.read_bytes() for path in Path(model2vec_folder()).iterdir()}
    Path("texts.txt").write_text("the fox __label__a\n")
    assert "also an input" in cli(command, expect=1).err
    assert {path: path.read_bytes() for path in Path("theirs").iterdir()} == before


def trained(tokenizer, **keywords):
    if tokenizer not in ("space", "words", "sentencepiece"):
        tiny_tokenizer(tokenizer).save(tokenizer := "tokenizer.json")
    texts = SENTENCES[:-1]
    return embedgpu.train(texts, labels=texts[::-1], file_format="labelDoc", tokenizer=tokenizer, dim=8, **keywords)


FOLDED = ["STRASSEN große ΟΔΌΣ \ufb01ne fo\xadx\u200bdogs \u200dthe\u200d, ＴＨＥ"]  # noqa: RUF001


@pytest.mark.parametrize("tokenizer", [*KINDS, "space", "words"])
def test_a_saved_folder_gives_the_same_vectors_under_the_rules_of_both_libraries(tokenizer):
    model, texts = trained(tokenizer), TEXTS + FOLDED
    model.save("out", format="model2vec")
    theirs, rows = (
        tokenizers.Tokenizer.from_file("out/tokenizer.json"),
        load_file("out/model.safetensors")["embeddings"],
    )
    assert len(rows) == theirs.get_vocab_size()
    assert json.loads(Path("out/config.json").read_text()).items() >= {"normalize": True, "max_length": None}.items()
    assert json.loads(Path("out/modules.json").read_text()) == modules("StaticEmbedding", "Normalize", first_path=".")
    assert_embeds(model, means(rows, [ids_of(theirs, text) for text in texts], normalize=True), texts)
    assert_embeds(embedgpu.load("out"), model.embed(texts), texts)


@pytest.mark.parametrize("tokenizer", [*KINDS, "words"])
def test_the_real_model2vec_agrees_both_ways(tokenizer):
    model2vec = pytest.importorskip("model2vec")
    model = trained(tokenizer)
    model.save("ours", format="model2vec")
    theirs = model2vec.StaticModel.from_pretrained("ours")
    assert_embeds(model, theirs.encode(TEXTS))
    weights = np.random.default_rng(0).random(len(theirs.embedding)).astype(np.float32)
    theirs = model2vec.StaticModel(theirs.embedding + 1, theirs.tokenizer, weights=weights, max_length=30)
    theirs.save_pretrained("theirs")
    assert_embeds(embedgpu.load("theirs"), theirs.encode(TEXTS))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"ngrams": 2, "bucket": 10}, "word or character n-grams"),
        ({"share_emb": False}, "-shareEmb 0"),
        ({"log_counts": True}, "-logCounts"),
        ({"similarity": "dot"}, "-similarity dot with -p 0.5"),
        ({"similarity": "dot", "p": 1}, "tokens that it has not seen would count in the mean"),
        ({"tokenizer": "sentencepiece"}, "SentencePiece's own file"),
    ],
)
def test_a_model_that_the_format_cannot_hold_is_refused(keywords, reason):
    with pytest.raises(embedgpu.SettingsError, match=reason):
        trained(**{"tokenizer": "uncased"} | keywords).save("out", format="model2vec")
    assert not Path("out").exists()


def test_a_classifier_and_a_counted_unknown_token_are_refused_until_training_drops_that():
    with pytest.raises(embedgpu.SettingsError, match="cannot hold labels"):
        embedgpu.train(["a __label__b"]).save("out", format="model2vec")
    tokenizer = tiny_tokenizer("uncased")
    files = {"modules.json": modules("StaticEmbedding")}
    model = embedgpu.load(write_folder("m", tokenizer, {"embedding.weight": random_rows(tokenizer)}, files))
    with pytest.raises(embedgpu.SettingsError, match="its unknown token has a vector"):
        model.save("out", format="model2vec")
    adapted = embedgpu.train(SENTENCES, labels=SENTENCES[::-1], file_format="labelDoc", init_model=model)
    adapted.save("out", format="model2vec")
    assert_embeds(embedgpu.load("out"), adapted.embed(TEXTS))


def test_saving_replaces_a_static_model_and_nothing_else():
    model = trained("uncased")
    model.save("out", format="model2vec")
    trained("words").save("out", format="model2vec")
    assert "quick" in embedgpu.load("out").words
    Path("project").mkdir()
    Path("project/config.json").write_text("{}")
    with pytest.raises(embedgpu.OutputError, match=r"config\.json that is not a static model's"):
        model.save("project", format="model2vec")
    assert [path.read_text() for path in Path("project").iterdir()] == ["{}"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", modules("Transformer", "Pooling"), "holds a transformer.*distill"),
        ("config.json", {"model_type": "bert"}, "holds a transformer.*distill"),
        ("modules.json", modules("StaticEmbedding", "Dense"), "its steps are StaticEmbedding, Dense"),
        ("modules.json", [3], "modules.json is damaged"),
        ("config.json", {"max_length": "long"}, "config.json is damaged"),
        ("tokenizer.json", {"model": 3}, "tokenizer.json is damaged"),
        ("tokenizer.json", json.loads(tiny_tokenizer("bytes").to_str()), "tokens, and its table 5 rows"),
        ("tokenizer.json", None, "it has no tokenizer.json"),
        ("model.safetensors", None, "holds no model.safetensors"),
        ("model.safetensors", "a pointer of Git LFS", "its header is damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(name, content, message):
    write_folder("m", tiny_tokenizer("uncased", ["a"]), {"embeddings": np.ones((5, 2), np.float32)}, {})
    if content is None:
        Path("m", name).unlink()
    else:
        Path("m", name).write_text(json.dumps(content))
    with pytest.raises(embedgpu.ModelFileError, match=message):
        embedgpu.load("m")


def test_the_hub_is_asked_only_for_a_name_that_says_so(monkeypatch):
    asked, folder = [], model2vec_folder()

    def snapshot_download(name, revision, allow_patterns):
        asked.append((name, revision, allow_patterns))
        return folder

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(snapshot_download=snapshot_download))
    with pytest.raises(embedgpu.ModelFileError, match="For the hub, write hf://someone/static"):
        embedgpu.load("someone/static")
    assert not asked
    assert_embeds(embedgpu.load("hf://someone/static@v2"), embedgpu.load(folder).embed(TEXTS))
    assert {each[:2] for each in asked} == {("someone/static", "v2")}
    asked.clear()
    Path(folder, "modules.json").write_text(json.dumps(modules("Transformer", "Pooling")))
    with pytest.raises(embedgpu.ModelFileError, match="holds a transformer"):
        embedgpu.load("hf://someone/bert")
    assert "safetensors" not in str(asked)


def test_a_stored_model_with_a_tokenizer_json_still_opens():
    """Its rows are 0 to 11 in pairs. It counts unknown tokens, and ends a text after three."""
    model = embedgpu.load(Path(__file__).parents[1] / "fixtures" / "v2" / "static.safetensors")
    assert model.words == ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "##a")
    np.testing.assert_allclose(model.embed(["A", "aa b a", ""]), [[8, 9], [20 / 3, 23 / 3], [0, 0]], rtol=1e-6)
