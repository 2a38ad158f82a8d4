import gzip
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import CASES, load, metrics_of, symbols, table
from hypothesis import example, given, settings
from hypothesis import strategies as st

import embedgpu
from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.core.tables import Tables
from embedgpu.formats import files
from embedgpu.formats.rows import format_numbers
from embedgpu.system.mapping import is_mapped

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ["m", "m.safetensors", "m.tsv", "m.vec"]
SYMBOL = st.binary(min_size=1, max_size=12).filter(lambda name: not set(name) & set(b"\0\t\n\v\f\r #\xef\xfe\xff"))


def save(model, name):
    files.save(model, {name: files.Format.for_path(name, model.settings)})


def test_numbers_are_written_as_c_writes_them_and_read_back():
    generator = np.random.default_rng(0)
    any_bits = generator.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    powers = np.float32(10.0 ** np.arange(-45, 39))
    edges = np.float32([0, -0.0, 0.5, 1234.5, 100000.5, 100001.5, 999999.5, 999999.4, 9.999995e-5, 120000, 3.4e38])
    values = np.concatenate(
        [
            any_bits[np.isfinite(any_bits)],
            np.float32(generator.normal(size=50_000)),
            edges,
            powers,
            np.nextafter(powers, 0),
        ]
    )
    texts = format_numbers(values[:, None], b"\t")
    assert texts == [b"\t%g" % value for value in values.tolist()]
    Path("m.tsv").write_bytes(b"".join(b"w%d%s\n" % pair for pair in enumerate(texts)))
    np.testing.assert_array_equal(table("m.tsv").ravel(), np.float32([float(text) for text in texts]))


@st.composite
def models(draw):
    words, labels = (draw(st.lists(SYMBOL, min_size=least, max_size=6, unique=True)) for least in (1, 0))
    chosen = Settings(
        dim=draw(st.integers(1, 20)),
        share_emb=draw(st.booleans()),
        ngrams=draw(st.integers(1, 2)),
        bucket=3,
        label="#",
        p=draw(st.floats(0, 2)),
        normalize_text=draw(st.booleans()),
        weight_sep=draw(st.sampled_from(":|é")),
        similarity=draw(st.sampled_from(["dot", "cosine"])),
        seed=draw(st.integers(0, 2**64 - 1)),
        init_rand_sd=1,
    )
    names = words + [b"#" + label for label in labels]
    counts = np.array(draw(st.lists(st.integers(1, 2**40), min_size=len(names), max_size=len(names))))
    return ModelData.untrained(chosen, Dictionary(pack_strings(names), counts, len(words), 2**41))


@settings(max_examples=40)
@given(models())
@pytest.mark.parametrize("name", NAMES)
def test_round_trip(name, model):
    save(model, name)
    shutil.move(name, "renamed.bin")
    loaded, kind, stored = files.load("renamed.bin", {"label": "#"})
    assert (symbols(loaded), loaded.dictionary.word_count) == (symbols(model), model.dictionary.word_count)
    expected = model.tables.values
    if kind.is_complete:
        assert stored == model.settings.stored()
        assert (loaded.dictionary.counts.tolist(), loaded.dictionary.token_count) == (
            model.dictionary.counts.tolist(),
            2**41,
        )
    else:
        expected = expected[:1, : len(model.dictionary)]
    np.testing.assert_allclose(loaded.tables.values, expected, rtol=0 if name == "m.safetensors" else 5.1e-6)


@pytest.mark.parametrize("path", sorted(CASES.glob("*/model")), ids=lambda path: path.parent.name)
def test_starspaces_files_are_written_again_byte_for_byte(path):
    model = load(path)
    files.save(model, files.with_tsv("m"))
    assert Path("m").read_bytes().partition(b"\nembedgpu {")[0] == path.read_bytes()
    if path.with_suffix(".tsv").exists():
        assert Path("m.tsv").read_bytes() == path.with_suffix(".tsv").read_bytes()
    assert load("m").dictionary.spelling == model.dictionary.spelling


def test_the_safetensors_library_agrees_in_both_directions():
    model = load(CASES / "ft4_unshared" / "model")
    save(model, "m.safetensors")
    tensors = safetensors.numpy.load_file("m.safetensors")
    np.testing.assert_array_equal([tensors["lhs"], tensors["rhs"]], model.tables.values)
    assert is_mapped(load("m.safetensors", mmap=True).tables.values)
    with safetensors.safe_open("m.safetensors", "np") as opened:
        del tensors["checksums"]
        safetensors.numpy.save_file(tensors | {"middle": np.ones(3, np.float32)}, "again", opened.metadata())
    np.testing.assert_array_equal(table("again"), model.tables.values)
    safetensors.numpy.save_file(tensors, "foreign")
    with pytest.raises(embedgpu.ModelFileError, match="not an embedgpu model"):
        load("foreign")


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_files_of_format_version_1_open(name):
    model, _, stored = files.load(FIXTURES / "v1" / name, {})
    assert symbols(model) == [b"a", b"b", b"c", b"#x", b"#y"]
    assert (stored["label"], stored["p"], stored["normalize_text"], stored["seed"]) == ("#", 0.25, True, 9)
    np.testing.assert_array_equal(model.tables.values.ravel(), np.arange(32) / 8)


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_a_later_format_version_is_refused(name):
    Path("later").write_bytes((FIXTURES / "v1" / name).read_bytes().replace(b'": 1, ', b'": 7, ', 1))
    with pytest.raises(embedgpu.ModelFileError, match="version 7"):
        load("later")


def test_a_model_remembers_label_p_and_normalize_text(cli):
    Path("train.txt").write_text("".join(f"Word{i} MORE #{'abc'[i % 3]}\n" for i in range(30)))
    flags = "-label # -p 1 -normalizeText 1"
    cli(f"train -trainFile train.txt -model m -similarity dot -ngrams 2 -bucket 9 {flags}")
    assert (
        cli("embed_doc m train.txt").out
        == cli(f"embed_doc m train.txt {flags}").out
        != cli("embed_doc m train.txt -p 0").out
    )
    assert cli("embed_doc m train.txt").out != cli("embed_doc m train.txt -normalizeText 0").out
    assert b"label: #\n" in cli("test -testFile train.txt -model m").out


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_every_cut_of_a_file_is_refused(name):
    whole = (FIXTURES / "v1" / name).read_bytes()
    # Cut where StarSpace's part ends, or in the final white space, a binary file is still a whole model.
    starspace_end = whole.find(b"\nembedgpu")
    intact = {starspace_end, starspace_end + 1, len(whole) - 1} if name == "model" else set()
    for size in set(range(len(whole))) - intact:
        Path("cut").write_bytes(whole[:size])
        with pytest.raises(embedgpu.ModelFileError):
            load("cut")


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.floats(0, 1, exclude_max=True), st.sampled_from([0, 9, 10, 41, 44, 57, 127, 128, 255])),
        min_size=1,
        max_size=3,
    )
)
@pytest.mark.parametrize("name", NAMES)
def test_a_corrupted_file_is_refused_or_usable(name, changes):
    if not Path(name).exists():
        save(load(FIXTURES / "v1" / "model"), name)
        Path("test.txt").write_text("a b #x\n")
    data = bytearray(Path(name).read_bytes())
    for place, byte in changes:
        data[int(place**2 * len(data))] = byte
    Path("corrupted").write_bytes(data)
    try:
        assert embedgpu.load("corrupted", label="#").evaluate("test.txt", device="cpu").examples == 1
    except embedgpu.EmbedGPUError as error:
        assert not isinstance(error, embedgpu.ResourceError)


@pytest.mark.parametrize("offsets", [[17], [45], [56], [72], [87], [87, 91]], ids=str)
def test_a_huge_number_in_the_header_allocates_nothing(offsets):
    """dim, bucket, the lengths of two names, and the dictionary's size, alone and with a word count to match."""
    data = bytearray((FIXTURES / "v1" / "model").read_bytes())
    for place, offset in enumerate(offsets):
        struct.pack_into("<i", data, offset, 2**31 - 9 - 2 * place)
    Path("m").write_bytes(data)
    with pytest.raises(embedgpu.ModelFileError):
        load("m")


@pytest.mark.parametrize(
    "content",
    [
        b"a\t1\t2\n__label__x\t3\t4\n",
        b"__label__x\t3\t4\r\n\r\na\t1\t2\r\n",
        b"2 2\na 1 2 \n__label__x 3 4 \n",
        b"\xef\xbb\xbfa\t+1.0\t2e0\r__label__x\t3\t4\r",
        "a\t1\t2\n__label__x\t3\t4\n".encode("utf-16"),
        b"a\t1\t2\n__label__x\t3\t4\na\t5\t6\n",
        gzip.compress(b"a 1 2\n__label__x 3 4\n"),
    ],
    ids=range(7),
)
def test_edited_text_models_are_read_properly(content):
    Path("m.tsv").write_bytes(content)
    model = load("m.tsv")
    assert (symbols(model), model.dictionary.word_count, model.tables.lhs.tolist()) == (
        [b"a", b"__label__x"],
        1,
        [[1, 2], [3, 4]],
    )


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("a\t1\t2\nb\t3\n", "line 2 has not 2 numbers"),
        ("a\t1\t2\nb\t3\t4\t5\n", "line 2 has not 2 numbers"),
        ("a\t1\t2\n\nb\t3\t4x\n", "line 3 has a value"),
        ("a\t1\t2\nb\tnan\t4\n", "line 2 has a value"),
        ("a\t1\t2\nb\t3,5\t4\n", "line 2 has a value"),
        ("3 2\na 1 2\nb 3 4\n", "announces 3 rows"),
        ("some words __label__a\n", "not a StarSpace, fastText"),
        ("", "empty"),
        ("STARSPACE-2017-1\0", "STARSPACE-2017-1"),
    ],
)
def test_damaged_text_models_are_refused(content, problem):
    Path("m.tsv").write_text(content)
    with pytest.raises(embedgpu.ModelFileError, match=problem):
        load("m.tsv")


@pytest.mark.parametrize("name", ["m.tsv", "m.vec"])
def test_a_text_model_that_is_cut_in_its_last_number(topics, name):
    embedgpu.train("train.txt", epoch=1, thread=1).save(name)
    all_but_last = re.sub(rb"\S+\n\Z", b"", Path(name).read_bytes())
    for end in (b"\n", b"\r\n", b" "):
        Path(name).write_bytes(all_but_last + b"-0.5" + end)
        assert load(name).tables.lhs[-1, -1] == -0.5
    for kept in (b"", b"-", b"-0", b"-0.", b"-0.0123456", b"1e", b"1e-0"):
        Path(name).write_bytes(all_but_last + kept)
        with pytest.raises(embedgpu.ModelFileError, match=r"not 100 numbers|not a finite number|end its last line"):
            load(name)


def word2vec_binary(words, rows, line_end=b""):
    entries = (word + b" " + row.astype("<f4").tobytes() + line_end for word, row in zip(words, rows, strict=True))
    return b"%d %d\n" % rows.shape + b"".join(entries)


@settings(max_examples=60)
@given(st.lists(SYMBOL, min_size=3, max_size=6, unique=True), st.integers(2, 40), st.sampled_from([b"", b"\n"]))
@example([b"+", b"a", b"b"], 2, b"")
def test_word2vecs_binary_format_loads(words, dim, line_end):
    words.sort(key=lambda word: word.startswith(b"__label__"))  # As in any model.
    rows = np.random.default_rng(dim).normal(size=(len(words), dim)).astype(np.float32)
    rows[0, 0] = np.frombuffer(b"1\n 2", np.float32)[0]
    Path("v.bin").write_bytes(word2vec_binary(words, rows, line_end))
    model = load("v.bin")
    assert symbols(model) == words
    np.testing.assert_array_equal(model.tables.lhs, rows)


def test_gensims_binary_vectors_start_both_kinds_of_training(cli, topics):
    vectors = pytest.importorskip("gensim.models").KeyedVectors(4)
    vectors.add_vectors(["stop0", "naïve"], np.float32([[0.1, 0.2, 0.3, 0.4], [0.5, -0.6, 0, 0.25]]))
    vectors.save_word2vec_format("v.bin.gz", binary=True)
    cli("train -trainFile train.txt -initModel v.bin.gz -model m.safetensors -epoch 1")
    cli("supervised -input train.txt -pretrainedVectors v.bin.gz -dim 4 -output m -epoch 1")
    for model in map(embedgpu.load, ("m.safetensors", "m.bin")):
        assert len(model.labels) == 12
        np.testing.assert_array_equal(model.lhs_table[list(model.words).index("naïve")], vectors["naïve"])


def test_damaged_binary_vectors_are_refused():
    words, rows = [b"a", b"b", b"c"], np.ones((3, 4))
    whole = word2vec_binary(words, rows)
    rows[1, 2] = np.inf
    problems = {whole[:size]: "does not hold the 3 vectors of 4" for size in range(7, len(whole))}
    problems |= {whole + b"d ": "does not hold", b"9" * 17 + whole: "does not hold"}
    for content, problem in (problems | {word2vec_binary(words, rows): "vector of 'b' is not finite"}).items():
        Path("v.bin").write_bytes(content)
        with pytest.raises(embedgpu.ModelFileError, match=problem):
            load("v.bin")


def test_text_vectors_as_long_as_binary_ones_stay_text():
    Path("v").write_bytes(b"2 2\n\x01a 1.0 2.0\n\xff 3.0 4.0\n")
    assert table("v").tolist() == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize(("flags", "kind"), [("", "labels"), ("-trainMode 5", "words")])
def test_starting_vectors_that_leave_no_example_name_the_cure(cli, topics, flags, kind):
    Path("glove.txt").write_text(f"{'other' if flags else 'stop0'} 0.1 0.2\nthe 0.3 0.4\n")
    command = f"train -trainFile train.txt -model m -initModel glove.txt -epoch 1 {flags}"
    err = cli(command, expect=1).err
    assert err.endswith(f"knows none of its {kind}. Add them with -growDictionary 1.\n") and "-minCount" not in err
    cli(f"{command} -growDictionary 1")


@pytest.mark.parametrize("epochs", [5, ord("{")])
def test_a_model_of_an_early_fasttext_is_refused(epochs):
    Path("m.bin").write_bytes(struct.pack("<12id", 100, 5, epochs, 1, 5, 1, 3, 3, 0, 0, 0, 100, 1e-4) + bytes(99))
    with pytest.raises(embedgpu.ModelFileError, match="cannot be loaded"):
        load("m.bin")


def test_no_unquantised_file_is_named_ftz(cli):
    with pytest.raises(embedgpu.SettingsError, match="`quantize` it"):
        embedgpu.load(FIXTURES / "v1" / "model").save("m.FTZ")
    assert "`quantize` it" in cli("export", FIXTURES / "v1" / "model", "m.ftz", expect=1).err
    assert not list(Path().iterdir())


def test_the_empty_symbol_of_a_starspace_tsv_keeps_its_vector():
    binary, text = (load(CASES / "messy_text" / name) for name in ("model", "model.tsv"))
    assert b"" in symbols(text) and symbols(text) == symbols(binary)
    np.testing.assert_array_equal(text.tables.lhs, binary.tables.lhs)


def test_nan_is_never_saved():
    model = load(FIXTURES / "v1" / "model")
    broken = ModelData(
        model.settings, model.dictionary, Tables(np.full_like(model.tables.values, np.nan), 2, model.tables.regions)
    )
    with pytest.raises(embedgpu.ModelFileError, match="NaN"):
        save(broken, "m.safetensors")
    assert not list(Path().iterdir())


@pytest.mark.skipif("STARSPACE" not in os.environ, reason="STARSPACE does not name a StarSpace binary")
@pytest.mark.parametrize("flags", ["", "-ngrams 3 -bucket 500 -shareEmb 0", "-similarity dot -useWeight 1"])
def test_the_real_starspace_scores_our_models_alike(cli, topics, flags):
    cli(f"train -trainFile train.txt -model m -epoch 1 {flags}")
    command = "test -testFile test.txt -model m -thread 1 -K 1 -predictionFile"
    ours = cli(f"{command} ours")
    theirs = subprocess.run(
        [os.environ["STARSPACE"], *command.split(), "theirs"], check=True, capture_output=True, timeout=60
    )
    assert metrics_of(theirs.stdout)["examples"] == metrics_of(ours.out)["examples"]
    scores = [
        [float(line[6:].partition("]")[0]) for line in Path(name).read_text().splitlines() if line[:1] == "("]
        for name in ("ours", "theirs")
    ]
    np.testing.assert_allclose(*scores, rtol=1e-4)


@pytest.mark.parametrize("text", ["a\t1\t2\n    \n\t3\t4\n\t\t\t\r\n", "2 2\na 1 2\n    \nb 3 4\n"])
def test_a_text_model_may_have_lines_of_white_space(text):
    Path("m").write_text(text)
    assert embedgpu.load("m").lhs_table.tolist() == [[1, 2], [3, 4]]
