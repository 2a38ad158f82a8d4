"""Noticing that a file which is to be read as text holds something else."""

import re

import numpy as np

PROBE_SIZE = 1 << 16
_LF = ord("\n")
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or a zip archive; save or unpack it as text first",
    rb"PAR1[\x15\x19]": "Parquet, which classify and convert read; make lines of it with `embedgpu convert`",
    rb'(?s).{7}\0.*\{"embedgpu_corpus"': "a prepared corpus, which serves only as an uncompressed training file",
    rb'(?s).{7}\0.*\{"embedgpu_index"': "a saved index, which serves only as uncompressed candidates",
}


def _is_unmarked_utf16(head: bytes) -> bool:
    """Whether ASCII characters, a line end among them, stand as pairs of bytes that all have one byte order."""
    little = np.frombuffer(head, "<u2", len(head) // 2)
    orders = [units[(units > 0) & (units < 128)] for units in (little, little.byteswap())]
    fewer, more = sorted(orders, key=len)
    return len(more) >= max(4, len(little) // 10, 10 * len(fewer)) and _LF in more


def require_text(head: bytes) -> None:
    """Raise `OSError` if a file that starts so holds no text."""
    for signature, kind in _NOT_TEXT.items():
        if re.match(signature, head[:48]):
            raise OSError(f"it is {kind}")
    if _is_unmarked_utf16(head):
        raise OSError("it looks like UTF-16 without a byte order mark; save it as UTF-8")
