"""The first bytes of files that the readers of lines and of tables must both recognise."""

import re

PARQUET = rb"PAR1[\x15\x19]"
SPREADSHEET_OR_ZIP = rb"PK\x03\x04|\xd0\xcf\x11\xe0"
# What neither reads, with what it is and what to do about it.
UNREADABLE = {
    rb"(?s).{257}ustar(\x0000|  \0)|7z\xbc\xaf|Rar!\x1a": "an archive; unpack it first",
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY": "compressed in a way other than gzip, bzip2, xz and zstd; unpack it first",
    rb"%PDF-\d": "a PDF; save it as text first",
}


def is_parquet(head: bytes) -> bool:
    return bool(re.match(PARQUET, head))
