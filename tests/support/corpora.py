"""Small corpora in every format, a model for them, and reading the results back."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import topic_lines

import embedgpu

TEXTS = [line.rpartition(" ")[0].replace(" ", "\n", 1) for line in topic_lines(240, 1).splitlines()]
RECORDS = [{"id": f"page {number}", "text": text} for number, text in enumerate(TEXTS)]
TREE = {
    "2023/a.jsonl.zst": RECORDS[:70],
    "2023/deep/a.jsonl.gz": RECORDS[70:100],
    "2024/a.parquet": RECORDS[100:170],
    "b.csv": RECORDS[170:200],
    "b.jsonl": RECORDS[200:],
}


def topic_model(path="m.bin", seed=0, **keywords):
    keywords = {"dim": 8, "word_ngrams": 2, "bucket": 50, "lr": 1, "device": "cpu", "thread": 1} | keywords
    model = embedgpu.supervised(topic_lines(300, seed).splitlines(), **keywords)
    model.save(path)
    return model


def save(path, records):
    """In the format that the name says."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), path, compression="zstd", row_group_size=25)
        return
    text = io.StringIO()
    if ".csv" in str(path):
        writer = csv.DictWriter(text, records[0])
        writer.writeheader()
        writer.writerows(records)
    else:
        text.writelines(json.dumps(record) + "\n" for record in records)
    with pa.output_stream(str(path)) as stream:
        stream.write(text.getvalue().encode())


def read(path):
    if str(path).endswith(".parquet"):
        return pq.read_table(path).to_pylist()
    with pa.input_stream(str(path)) as stream:
        text = stream.read().decode()
    if ".csv" not in str(path):
        return [json.loads(line) for line in text.splitlines()]
    rows = csv.DictReader(io.StringIO(text, newline=""))
    return [{key: float(cell) if "score" in key and cell else cell for key, cell in row.items()} for row in rows]


def save_tree(folder="crawl"):
    for name, records in TREE.items():
        save(Path(folder, name), records)


def names_in(folder):
    """Without hidden files."""
    names = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(str(name) for name in names if not any(part.startswith(".") for part in name.parts))


def read_tree(folder):
    assert names_in(folder) == list(TREE)
    return [record for name in TREE for record in read(Path(folder, name))]


def column(records, name):
    return [record[name] for record in records]
