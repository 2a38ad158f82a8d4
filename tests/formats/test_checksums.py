"""Damage to embedgpu's own formats: models, pickles, indexes, checkpoints and prepared corpora."""

import json
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import embedgpu

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
TRAIN = "train -trainFile train.txt -dim 4 -epoch 2"
WRITERS = {
    "model": f"{TRAIN} -model file.safetensors",
    "checkpoint": f"{TRAIN} -model m -checkpoint file.safetensors",
    "corpus": "prepare -trainFile train.txt -output file.safetensors",
}
FILE = Path("file.safetensors")


def places_of_tensors(content):
    body = 8 + int.from_bytes(content[:8], "little")
    offsets = (entry["data_offsets"] for name, entry in json.loads(content[8:body]).items() if name != "__metadata__")
    return [place for start, stop in offsets if stop > start for place in (body + start, body + stop - 1)]


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def every_flip(content, most=400):
    """The file with one bit flipped, for a seeded sample of its bits and all those of its first and last bytes."""
    bits = 8 * len(content)
    chosen = np.random.default_rng(0).permutation(bits)[:most].tolist()
    for bit in {*chosen, *range(8 * 12), *range(bits - 8 * 24, bits)}:
        yield bit, content[: bit // 8] + bytes([content[bit // 8] ^ 1 << bit % 8]) + content[bit // 8 + 1 :]


@pytest.mark.parametrize(
    "name", ["v2/model", "v2/model.safetensors", "v2/model.bin", "v2/model.ftz", "v2/checkpoint", "v2/corpus",
             "release_0_2/idf.safetensors", "release_0_2/documents.index"],
)  # fmt: skip
def test_any_flipped_bit_is_noticed(name):
    read = embedgpu.train if name.endswith("corpus") else embedgpu.load
    if name.endswith("index"):
        read = embedgpu.load(FIXTURES.parent / "release_0_2" / "idf.safetensors").index
    read(FIXTURES.parent / name)
    unnoticed = []
    for bit, content in every_flip((FIXTURES.parent / name).read_bytes()):
        FILE.write_bytes(content)
        try:
            read(FILE)
        except (embedgpu.ModelFileError, embedgpu.DataError):
            continue
        unnoticed.append(divmod(bit, 8))
    assert not unnoticed


@pytest.mark.parametrize("name", ["model", "model.ftz"])
def test_a_model_that_cannot_be_used_in_place_is_verified_also_under_mmap(name):
    whole = (FIXTURES.parent / "v2" / name).read_bytes()
    FILE.write_bytes(flipped(whole, whole.index(b"awful")))
    with pytest.raises(embedgpu.ModelFileError, match="checksums do not match"):
        embedgpu.load(FILE, mmap=True)


def test_a_damaged_pickle_is_refused():
    model = embedgpu.load(FIXTURES / "model.safetensors")
    whole = pickle.dumps(model)
    with pytest.raises(embedgpu.ModelFileError, match="checksums do not match"):
        pickle.loads(flipped(whole, whole.index(model.lhs_table[3].tobytes())))


@pytest.mark.parametrize("name", ["m.safetensors", "m.bin"])
def test_damage_to_a_mapped_model_is_never_passed_on(cli, topics, name):
    model = embedgpu.supervised("train.txt", dim=4, word_ngrams=2, bucket=300)
    model.save(name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(flipped(whole, whole.index(model.lhs_table[3].tobytes())))
    mapped = embedgpu.load(name, mmap=True)
    for use in (
        lambda: mapped.save("new.safetensors"),
        lambda: mapped.save("new.vec"),
        lambda: pickle.dumps(mapped),
        lambda: mapped.index(["w1_1"]).save("new.index"),
        lambda: embedgpu.quantize(mapped),
        lambda: embedgpu.supervised("train.txt", init_model=mapped),
        lambda: embedgpu.supervised("train.txt", init_model=mapped, grow_dictionary=True),
    ):
        with pytest.raises(embedgpu.ModelFileError, match="checksums do not match"):
            use()
    for command in ("predict {}", "classify {} test.txt", "test {} test.txt", "fasttext predict {} test.txt",
                    "export {} new -mmap 1", "info {} -mmap 1"):  # fmt: skip
        assert "checksums do not match" in cli(command.format(name), expect=1).err
    cli(f"classify {name} test.txt -mmap 1")
    assert not list(Path().glob("new*"))


@pytest.mark.parametrize("kind", WRITERS)
def test_info_notices_one_wrong_bit_anywhere(cli, topics, kind):
    cli(WRITERS[kind])
    assert b"checksums    match\n" in cli("info", FILE).out
    whole = FILE.read_bytes()
    for place in (whole.index(b"__label__"), *places_of_tensors(whole)):
        FILE.write_bytes(flipped(whole, place))
        assert "file.safetensors" in cli("info", FILE, expect=1).err


@pytest.mark.parametrize("kind", WRITERS)
def test_the_checksums_are_as_the_format_defines_them(cli, topics, kind):
    Path("train.txt").write_text(Path("train.txt").read_text() * (350 if kind == "corpus" else 1))
    cli(WRITERS[kind] + " -ngrams 2 -bucket 110000 -dim 10 -shareEmb 0" * (kind != "corpus"))
    tensors = safetensors.numpy.load_file(FILE)
    with safetensors.safe_open(FILE, "np") as opened:
        expected = [zlib.crc32(json.dumps(opened.metadata(), sort_keys=True).encode())]
        safetensors.numpy.save_file(tensors, "reordered", opened.metadata())
    stored = tensors.pop("checksums").view("<u4").tolist()
    assert max(tensor.nbytes for tensor in tensors.values()) > 2**22
    for _, tensor in sorted(tensors.items()):
        rows = 2**22 // max(1, tensor[:1].nbytes)
        expected += [zlib.crc32(tensor[first : first + rows]) for first in range(0, len(tensor), rows)]
    assert stored == expected
    assert b"checksums    match\n" in cli("info reordered").out


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint", "corpus"])
def test_a_file_without_checksums_opens(cli, name):
    assert b"checksums    none\n" in cli("info", FIXTURES / name).out


@pytest.mark.parametrize("kind", ["model.safetensors", *WRITERS])
def test_a_zeroed_or_missing_end_is_refused_on_opening(cli, topics, kind):
    if kind in WRITERS:
        cli(WRITERS[kind])
    whole = (FILE if kind in WRITERS else FIXTURES / kind).read_bytes()
    starts = (*sorted(places_of_tensors(whole))[:-4], len(whole) - 60)
    damaged = {whole[:start].ljust(len(whole), b"\0"): "filled with zeros" for start in starts}
    for content, problem in (damaged | {whole[:-1]: "cut short"}).items():
        FILE.write_bytes(content)
        with pytest.raises(embedgpu.EmbedGPUError, match=problem):
            embedgpu.train(FILE) if kind == "corpus" else embedgpu.load(FILE)


@pytest.mark.parametrize("finished", [False, True])
def test_damage_is_neither_resumed_from_nor_exported(cli, topics, finished):
    cli(WRITERS["checkpoint"] + " -maxTrainTime 0" * (not finished))
    whole = FILE.read_bytes()
    FILE.write_bytes(flipped(whole, whole.index(embedgpu.load(FILE).lhs_table[3].tobytes())))
    assert np.isfinite(embedgpu.load(FILE, mmap=True).lhs_table).all()  # Mapping does not read the table.
    assert "checksums do not match" in cli(f"{WRITERS['checkpoint']} -resume 1", expect=1).err
    assert "checksums do not match" in cli("export", FILE, "new.safetensors", expect=1).err
