"""What other programs store about a Parquet file's columns, kept true when columns are added and rows are dropped."""

import json
from typing import Any, NamedTuple

Metadata = dict[bytes, bytes]
_PANDAS = b"pandas"
_SPARK = b"org.apache.spark.sql.parquet.row.metadata"
# Schemas that would hide the new columns. Without them, their readers take the file's own.
_OTHER_SCHEMAS = (b"ARROW:schema", b"parquet.avro.schema", b"avro.schema", b"iceberg.schema", b"writer.model.name")
_SPARK_TYPES = {"string": "string", "int64": "long", "float": "float", "double": "double"}


class RangeIndex(NamedTuple):
    """An index of pandas' that no column holds. It counts the rows, so it shifts when some are dropped."""

    column: str  # The name for a column that holds it.
    name: Any
    start: int
    step: int


def is_from_spark(metadata: Metadata) -> bool:
    return _SPARK in metadata


def _parsed(metadata: Metadata, key: bytes, member: str) -> dict[str, Any] | None:
    """The JSON object under a key, if it has this list."""
    try:
        stored = json.loads(metadata[key])
    except (KeyError, ValueError):
        return None
    return stored if isinstance(stored, dict) and isinstance(stored.get(member), list) else None


def _length_of(index: Any) -> int | None:
    """None for an index that is a column, or whose description is damaged."""
    try:
        return len(range(index["start"], index["stop"], index["step"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def range_index(metadata: Metadata, taken: list[str], rows: int) -> RangeIndex | None:
    """That of a file with so many rows, if it has one. Its column gets a name that is not `taken`."""
    stored = _parsed(metadata, _PANDAS, "index_columns")
    for index in stored["index_columns"] if stored else ():
        if _length_of(index) == rows:  # pandas itself ignores a range of another length.
            name = index.get("name")
            names = [name] if isinstance(name, str) else []
            names += [f"__index_level_{level}__" for level in range(len(taken) + 1)]
            column = next(each for each in names if each not in taken)
            return RangeIndex(column, name, index["start"], index["step"])
    return None


def _spark_type(kind: Any) -> Any:
    if kind.num_fields:
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    return _SPARK_TYPES[str(kind)]


def updated(metadata: Metadata, added: list[Any], index: RangeIndex | None) -> Metadata:
    """A file's metadata, once it has the `added` fields of Arrow's. One of them may hold the `index`."""
    metadata = {key: value for key, value in metadata.items() if key not in _OTHER_SCHEMAS}
    spark = _parsed(metadata, _SPARK, "fields")
    if spark:
        spark["fields"] += [
            {"name": field.name, "type": _spark_type(field.type), "nullable": True, "metadata": {}} for field in added
        ]
        metadata[_SPARK] = json.dumps(spark).encode()
    pandas = _parsed(metadata, _PANDAS, "columns")
    if pandas and index:
        pandas["index_columns"] = [index.column]
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        pandas["columns"].append({"name": index.name, "field_name": index.column, **types})
        metadata[_PANDAS] = json.dumps(pandas).encode()
    return metadata
