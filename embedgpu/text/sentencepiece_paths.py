"""A SentencePiece model as our files keep it: without the paths that its trainer noted in it."""

from collections.abc import Iterator

# Field numbers of sentencepiece_model.proto. TrainerSpec has input, model_prefix and seed_sentencepieces_file, and
# each of the two NormalizerSpecs has normalization_rule_tsv. Cutting text uses none of them.
_PATHS_IN = {2: (1, 2, 54), 3: (6,), 5: (6,)}
_VARINT, _SIZED = 0, 2  # Protocol Buffers' wire types.
_FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = shift = 0
    while True:
        byte = message[position]
        position += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each field's number, all its bytes, and those of its value."""
    position = 0
    while position < len(message):
        start = position
        key, value_start = _read_varint(message, position)
        if key & 7 == _VARINT:
            _, position = _read_varint(message, value_start)
        elif key & 7 == _SIZED:
            size, value_start = _read_varint(message, value_start)
            position = value_start + size
        else:
            position = value_start + _FIXED_BYTES[key & 7]
        yield key >> 3, message[start:position], message[value_start:position]


def without_paths(tokenizer: bytes) -> bytes:
    parts = []
    for number, field, value in _fields(tokenizer):
        if number in _PATHS_IN:
            kept = b"".join(inner for key, inner, _ in _fields(value) if key not in _PATHS_IN[number])
            parts.append(_varint(number << 3 | _SIZED) + _varint(len(kept)) + kept)
        else:
            parts.append(field)
    return b"".join(parts)
