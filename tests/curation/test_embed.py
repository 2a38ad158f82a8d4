"""`embedgpu embed` on records."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import RECORDS, TEXTS, TREE, column, names_in, read, save, topic_model

import embedgpu

STEMS = ["2023/a", "2023/deep/a", "2024/a", "c", "d"]


@pytest.fixture(autouse=True)
def vectors(crawl):
    Path("crawl/b.csv").rename("crawl/c.csv")
    Path("crawl/b.jsonl").rename("crawl/d.jsonl")
    return topic_model().embed(TEXTS)


def test_a_tree_gives_numpy_files_with_the_ids_beside_them(cli, device, vectors):
    assert "Wrote 240 vectors of 8" in cli(f"embed m.bin crawl -format npy -output out -device {device}").err
    assert names_in("out") == [stem + ending for stem in STEMS for ending in (".ids.jsonl", ".npy")]
    np.testing.assert_allclose(np.concatenate([np.load(f"out/{stem}.npy") for stem in STEMS]), vectors, atol=1e-5)
    ids = [each for stem in STEMS for each in read(f"out/{stem}.ids.jsonl")]
    assert ids == [{"id": each["id"]} for each in RECORDS]
    Path("out/c.ids.jsonl").unlink()
    assert "Skipped 4 files" in cli("embed m.bin crawl -format npy -output out").err


def test_a_tree_gives_parquet_with_lists_of_a_fixed_size(cli, device, vectors):
    cli(f"embed m.bin crawl -format parquet -output out -device {device}")
    tables = [pq.read_table(f"out/{stem}.parquet") for stem in STEMS]
    assert all(table["embedding"].type == pa.list_(pa.float32(), 8) for table in tables)
    assert ["text" in table.column_names for table in tables] == [name.endswith(".parquet") for name in TREE]
    records = [record for table in tables for record in table.to_pylist()]
    assert column(records, "id") == column(RECORDS, "id")
    np.testing.assert_allclose(column(records, "embedding"), vectors, atol=1e-5)


def test_parquet_stays_parquet_unless_the_name_says_otherwise(cli):
    cli("embed m.bin crawl/2024 crawl/c.csv -output out")
    assert names_in("out") == ["2024/a.parquet", "c.ids.jsonl", "c.npy"]
    save("in.parquet", [{"key": 2**60 + number, "body": text} for number, text in enumerate(TEXTS[:3])])
    cli("embed m.bin in.parquet -field body -id key -vectorField v -output v.parquet")
    assert pq.read_schema("v.parquet").names == ["key", "v"] and read("v.parquet")[2]["key"] == 2**60 + 2
    cli("embed m.bin in.parquet -field body -id key -output v.npy")
    assert column(read("v.ids.jsonl"), "key") == [2**60, 2**60 + 1, 2**60 + 2]


def test_a_bad_record_gets_zeros_and_shifts_nothing(cli):
    lines = b'{"id": 1, "text": "w1_1"}\n\n{"id": "b"}\nbroken\n{"id": 4, "text": "w1_1"}\n'
    assert "2 for bad records" in cli("embed m.bin -output v.npy", stdin=lines).err
    assert np.load("v.npy").any(axis=1).tolist() == [True, False, False, True]
    assert column(read("v.ids.jsonl"), "id") == [1, "b", None, 4]
    cli("embed m.bin -output v.parquet", stdin=lines)
    assert column(read("v.parquet"), "id") == ["1", "b", None, "4"]
    assert np.array_equal(column(read("v.parquet"), "embedding"), np.load("v.npy"))


@pytest.mark.parametrize("name", ["lines.csv", "lines.json"])
def test_plain_lines_have_no_ids(cli, vectors, name):
    Path(name).write_text("".join(text.replace("\n", " ") + "\n" for text in TEXTS))
    cli(f"embed m.bin {name} -output v.npy")
    np.testing.assert_allclose(np.load("v.npy"), vectors, atol=1e-6)
    assert not Path("v.ids.jsonl").exists()
    Path("v.ids.jsonl").write_text("mine")
    assert "was not written" in cli(f"embed m.bin {name} -output v.npy").err
    assert Path("v.ids.jsonl").read_text() == "mine"
    cli(f"embed m.bin {name} -output v.parquet")
    assert column(read("v.parquet"), "row") == list(range(240))


def test_tabs_between_documents_make_no_table(cli):
    lines = ["title\ttext", "a b\tc", "d\te f"]
    embedgpu.train(lines, file_format="labelDoc", dim=4, epoch=1, model="docs", device="cpu")
    cli("embed docs -output v.npy", stdin="\n".join(lines).encode())
    assert np.load("v.npy").shape == (3, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("crawl/d.jsonl -output v.npy -format parquet", "should not be named"),
        ("crawl/d.jsonl -output v.npy -vectorField v", "-vectorField names a column"),
        ("crawl/2024/a.parquet -output v.parquet -vectorField text", "Name another with -vectorField"),
        ("crawl/d.jsonl -output v.parquet -vectorField id", "Name another with -vectorField"),
        ("v.ids.jsonl -output v.npy", "also an input"),
        ("v.ids.jsonl v.ids.csv -output out", "2 results would be named"),
        ("crawl -output crawl", "also an input"),
        ("crawl/d.jsonl -side word -field text -output v.npy", "-side word takes"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, words, message):
    save("v.ids.jsonl", RECORDS)
    save("v.ids.csv", RECORDS)
    before = sorted(Path().rglob("*"))
    assert message in cli(f"embed m.bin {words}", expect=1).err
    assert sorted(Path().rglob("*")) == before
