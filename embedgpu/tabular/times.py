"""Times that are written as text: numbers, ISO 8601, and dates that can be read in only one way."""

import contextlib
import functools
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np

from embedgpu.tabular.numbers import DecimalMarks, UnreadableText, is_number

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NANOSECONDS = re.compile(r":\d\d[.,]\d{6}(\d{1,3})")
_CLOCK = re.compile(r"(?:^|[\sT,])(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([AP]M)?\s*(Z|UTC|GMT|[+-][\d:]{2,5})?$", re.I)
_CLEAR_DATES = "%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y", "%Y %m"
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"
_LONGEST_TIME = 100


def _since_epoch(moment: datetime) -> int:
    """In nanoseconds. Without a zone, a time counts as UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def _iso_time(text: str) -> int:
    finest = _NANOSECONDS.search(text)  # Python drops them.
    return _since_epoch(datetime.fromisoformat(text)) + (int(finest[1].ljust(3, "0")) if finest else 0)


@functools.lru_cache(maxsize=1 << 16)
def _iso_date(text: str, order: str) -> str:
    words = re.sub(r"[\s,./-]+", " ", text).strip()
    for form in (order, *_CLEAR_DATES):
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, form).date().isoformat()
    raise ValueError(text)


def _time(text: str, order: str) -> int | None:
    """Nanoseconds since 1970, or None. `order` says whether the day or the month of 01/02/2024 comes first."""
    text = text.strip()
    if len(text) > _LONGEST_TIME:
        return None
    with contextlib.suppress(ValueError):
        return _iso_time(text)
    with contextlib.suppress(ValueError):
        clock = _CLOCK.search(text)
        if not clock:
            return _iso_time(_iso_date(text, order))
        hour, rest, half, zone = clock.groups("")
        if half:
            hour = str(int(hour) % 12 + (12 if half.upper() == "PM" else 0))
        date = _iso_date(text[: clock.start()], order) if clock.start() else "1970-01-01"
        return _iso_time(f"{date}T{hour:0>2}{rest}{zone if zone.startswith(('+', '-')) else ''}")
    return None


def _dates(texts: Sequence[str], setting: str) -> list[int]:
    """Read all with the day first, or all with the month first, whichever alone fits."""
    day_first, month_first = ([_time(text, order) for text in texts] for order in (_DAY_FIRST, _MONTH_FIRST))
    for text, by_day, by_month in zip(texts, day_first, month_first, strict=True):
        if by_day is None and by_month is None:
            if is_number(text):
                raise UnreadableText(text, "which is a number among dates. Keep one kind.")
            raise UnreadableText(text, f"which is no number or date like 2024-12-31. Give its form with {setting}.")
    fitting = [times for times in (day_first, month_first) if None not in times]
    if not fitting:
        text = texts[max(day_first.index(None), month_first.index(None))]
        raise UnreadableText(text, "so some dates start with the day and others with the month. Keep one kind.")
    for text, first, second in zip(texts, fitting[0], fitting[-1], strict=True):
        if first != second:
            advice = f"Say which with {setting}, as in '%d/%m/%Y' or '%m/%d/%Y %H:%M'."
            raise UnreadableText(text, f"in which the day or the month may come first. {advice}")
    return [time for time in fitting[0] if time is not None]


def _formatted_time(text: str, time_format: str, setting: str) -> int:
    try:
        return _since_epoch(datetime.strptime(text.strip(), time_format))
    except (ValueError, re.error):
        raise UnreadableText(text, f"which does not fit {setting} {time_format!r}.") from None


def parse_times(texts: Sequence[str], time_format: str, setting: str) -> np.ndarray:
    """One column's times, as datetime64 in UTC, as int64 or as exact decimals. Raises `UnreadableText`.

    `time_format` is as for `strptime`, and `setting` is the flag or keyword that gives it, for messages.
    """
    if time_format:
        times = [_formatted_time(text, time_format, setting) for text in texts]
    elif all(map(is_number, texts)):
        marks = DecimalMarks()
        numbers = [Decimal(marks.with_point(text)) for text in texts]
        if all(number.copy_abs() < 2**63 and number == int(number) for number in numbers):
            return np.array(list(map(int, numbers)), np.int64)
        return np.array(numbers, object)
    else:
        times = _dates(texts, setting)
    if max(map(abs, times), default=0) < 2**63:
        return np.array(times, "datetime64[ns]")
    return np.array([time // 1000 for time in times], "datetime64[us]")
