"""As much of Thrift's compact protocol as it takes to find and change numbers in Parquet's footers and page headers."""

from collections.abc import Mapping
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_LONG_LIST = 15  # From this length on, a list's length follows its first byte.

# By a field's id: a name for its value, or else the fields that are wanted in its struct or its list of structs.
Wanted = Mapping[int, Any]
Found = list[tuple[str, int, int]]  # Those names in the order of the data, each with the start and end of its value.


def _read_varint(data: bytes, place: int) -> tuple[int, int]:
    value = shift = 0
    while data[place] & 0x80:
        value |= (data[place] & 0x7F) << shift
        place, shift = place + 1, shift + 7
    return value | data[place] << shift, place + 1


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def read_integer(data: bytes, place: int) -> tuple[int, int]:
    """An i16, i32 or i64, and where it ends."""
    zigzag, end = _read_varint(data, place)
    return (zigzag >> 1) ^ -(zigzag & 1), end


def integer(value: int) -> bytes:
    return _varint((value << 1) ^ (value >> 63))


def read_list_header(data: bytes, place: int) -> tuple[int, int]:
    """A list's length, and where its first item starts."""
    length = data[place] >> 4
    return _read_varint(data, place + 1) if length == _LONG_LIST else (length, place + 1)


def struct_list_header(length: int) -> bytes:
    first = bytes([min(length, _LONG_LIST) << 4 | _STRUCT])
    return first + _varint(length) if length >= _LONG_LIST else first


def _scan_value(data: bytes, place: int, kind: int, wanted: Wanted | None, found: Found) -> int:
    if kind == _STRUCT:
        return scan_struct(data, place, wanted, found)
    if kind == _BINARY:
        length, place = _read_varint(data, place)
        return place + length
    if kind == _LIST or kind == _SET:
        item_kind = data[place] & 0x0F
        length, place = read_list_header(data, place)
        if length > len(data) - place:
            raise IndexError("A list runs past the end of the data.")
        for _ in range(length):
            place = _scan_value(data, place, item_kind, wanted, found)
        return place
    if _I16 <= kind <= _I64:
        return _read_varint(data, place)[1]
    if kind == _DOUBLE:
        return place + 8
    if kind <= _BYTE:
        return place + 1
    raise NotImplementedError(f"Parquet's metadata has a value of Thrift's type {kind}.")


def scan_struct(data: bytes, place: int, wanted: Wanted | None, found: Found) -> int:
    """Add the wanted fields of the struct at `place` to `found`, and return where it ends."""
    field = 0
    while header := data[place]:
        place += 1
        kind = header & 0x0F
        if header >> 4:
            field += header >> 4
        else:
            field, place = read_integer(data, place)
        start = place
        inner = wanted.get(field) if wanted else None
        if _I16 <= kind <= _I64:  # Most fields are, and a call for each would be slow for wide tables.
            while data[place] & 0x80:
                place += 1
            place += 1
        elif kind > _FALSE:  # A truth value is part of its field's header.
            place = _scan_value(data, place, kind, None if isinstance(inner, str) else inner, found)
        if isinstance(inner, str):
            found.append((inner, start, place))
    return place + 1
