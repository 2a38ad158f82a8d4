"""What the headers of Parquet's pages say about a column chunk. pyarrow does not show them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from embedgpu.tabular import thrift

# From parquet.thrift: PageHeader, with the headers of the two kinds of data page and of a dictionary.
_PAGE_HEADER = {
    2: "size",
    3: "stored_size",
    5: {1: "values", 2: "encoding"},
    7: {1: "entries"},
    8: {1: "values", 4: "encoding"},
}
_DICTIONARY_ENCODINGS = 2, 8
_PAGE_HEADER_SIZE = 1 << 14  # Enough for the extremes that pyarrow puts there.


def _page_headers(source: Any, chunk: Any) -> Iterator[dict[str, int]]:
    place = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    end = place + chunk.total_compressed_size
    while place < end:
        data = source.read_at(min(_PAGE_HEADER_SIZE, end - place), place)
        found: thrift.Found = []
        place += thrift.scan_struct(data, 0, _PAGE_HEADER, found)
        header = {name: thrift.read_integer(data, start)[0] for name, start, _ in found}
        yield header
        place += max(0, header["stored_size"])


def dictionary_use(source: Any, chunk: Any) -> tuple[int, int]:
    """At most how large a column chunk's dictionary is, and how many values repeat an entry. Nothing is decoded."""
    # Damage is left for pyarrow to describe.
    with contextlib.suppress(LookupError, OSError, OverflowError, RuntimeError, StopIteration, ValueError):
        headers = _page_headers(source, chunk)
        dictionary, values = next(headers), 0
        for header in headers:
            if header["encoding"] not in _DICTIONARY_ENCODINGS:  # The writer has given up on the dictionary.
                break
            values += header["values"]
        # Each entry stands for one value, unless the dictionary was made for other rows, as a categorical's is.
        if 0 <= dictionary["entries"] <= values and dictionary["size"] >= 0:
            return dictionary["size"], values - dictionary["entries"]
    return chunk.total_uncompressed_size, chunk.num_values
