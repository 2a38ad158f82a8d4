"""Opening bytes: compression, encodings, and the limit on a line."""

import bz2
import gzip
import io
import lzma
import random
import struct
from pathlib import Path

import pytest

from embedgpu.errors import DataError, ResourceError, SettingsError
from embedgpu.system import streams
from embedgpu.text.source import Source, joined

TEXT = b"".join(b"good bad %d\n" % (number * 7919) for number in range(600))
FORMATS = "gz", "bz2", "xz", "zst"


def content_of(data, name="input", encoding=None):
    Path(name).write_bytes(data)
    with streams.open_input(name) as content:
        return b"".join(streams.utf8_chunks(name, content, encoding, size=100))


def trickled(data):
    """A pipe that gives one byte at a time."""
    return streams.as_stream(data[place : place + 1] for place in range(len(data)))


@pytest.mark.parametrize("compression", FORMATS)
def test_every_stream_is_read_from_a_file_or_a_slow_pipe(compression):
    packed = b"".join(streams.compress(part, compression) for part in (TEXT, b"", TEXT))
    assert content_of(packed) == streams.decompressed(trickled(packed)).read() == 2 * TEXT
    assert not streams.is_plain_file("input")


@pytest.mark.parametrize(("compression", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_other_programs_read_what_is_written_and_padding_is_passed_over(compression, module):
    assert module.decompress(streams.compress(TEXT, compression)) == TEXT
    assert content_of(2 * (module.compress(300 * TEXT[:4000]) + bytes(4))) == 600 * TEXT[:4000]


@pytest.mark.parametrize("compression", FORMATS)
def test_damage_or_a_cut_in_a_later_stream_is_refused(compression):
    whole = streams.compress(TEXT, compression)
    for place in (0, 1) if compression == "zst" else (0, 1, 100, len(whole) - 7):  # zstd's checksum is optional.
        damaged = bytearray(whole)
        damaged[place] ^= 255
        with pytest.raises(DataError, match="'input' cannot be read: the compressed data"):
            content_of(whole + damaged + whole)
    for size in random.Random(0).sample(range(2, len(whole)), 10):
        with pytest.raises(DataError, match="cut short"):
            content_of(whole + whole[:size])


def test_zstd_may_start_with_a_skippable_frame_and_have_a_long_window():
    skippable = struct.pack("<III", 0x184D2A50, 4, 0)
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])  # A window of 2 GB, as `zstd --long=31` writes.
    last_raw_block = (len(TEXT) << 3 | 1).to_bytes(3, "little") + TEXT
    assert content_of(2 * (skippable + header + last_raw_block)) == 2 * TEXT
    assert content_of(2 * (header + last_raw_block)) == 2 * TEXT
    assert content_of(2 * (streams.compress(TEXT, "zst") + skippable)) == 2 * TEXT


@pytest.mark.parametrize("text", [TEXT, b"", b"B", b"BZh is an id\n"])
def test_plain_text_is_read_whatever_its_name(text):
    assert content_of(text, "unpacked.gz") == text
    assert streams.is_plain_file("unpacked.gz")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides_and_otherwise_the_named_encoding(encoding):
    text = "привет 😀\r\n" * 30
    assert content_of(("\ufeff" + text).encode(encoding), encoding="cp1252") == text.encode()
    assert content_of(text.encode(encoding), encoding=encoding) == text.encode()


def test_a_byte_that_does_not_fit_the_encoding_is_refused_with_its_line():
    with pytest.raises(DataError, match="line 601 is not cp1252"):
        content_of(TEXT + b"\x81\n", encoding="windows-1252")
    with pytest.raises(SettingsError, match="Unknown -encoding 'hex'"):
        content_of(TEXT, encoding="hex")


@pytest.mark.parametrize("text", ["a\n", "a longer line\n", 30 * "word " + "\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_typed_line_does_not_wait_for_the_next(text, encoding):
    def typed():
        yield text.encode(encoding)
        raise AssertionError("it waited")

    content = streams.decompressed(streams.as_stream(typed()))
    chunks, line = streams.utf8_chunks("-", content, interactive=True), b""
    while not line.endswith(b"\n"):
        line += next(chunks)
    assert line == text.encode()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("before", [b"", b"a\n"])
@pytest.mark.parametrize("word", [b"a ", b"a\r"])
def test_a_line_past_the_limit_is_refused_by_name(monkeypatch, pack, before, word):
    monkeypatch.setattr(streams, "LONGEST_LINE", 1000)
    monkeypatch.setattr(streams, "UNPACKED_SIZE", 64)
    Path("fits").write_bytes(pack(before + 500 * word + b"\n"))
    Path("long").write_bytes(pack(before + 600 * word + b"\n"))
    assert b"".join(map(joined, Source.single("fits").blocks_of(64, cr_ends_line=False))).endswith(500 * word + b"\n")
    with pytest.raises(DataError, match="'long' has a line of more than 1 kB"):
        list(Source.single("long").blocks_of(64, cr_ends_line=False))


def test_a_lack_of_memory_names_the_files(cli, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr("embedgpu.text.reader.tokenize", fail)
    Path("long.txt").write_bytes(TEXT)
    assert "Out of memory with 'long.txt'" in cli("skipgram -input long.txt -output m", expect=1).err


def test_a_line_that_cannot_fit_in_memory_is_refused_before_it_fills_it(monkeypatch):
    monkeypatch.setattr(streams, "host_memory_limit", lambda: 10**8)
    endless = streams.as_stream(iter(lambda: bytes(1 << 20), None))
    with pytest.raises(ResourceError, match=r"'zeros' has a line of 50\.3 MB or more"):
        for _ in streams.utf8_chunks("zeros", endless):
            pass
    assert list(streams.limited("short", io.BytesIO(b"a\nb"))) == [b"a\n", b"b"]
