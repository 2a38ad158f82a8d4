"""The one way from inputs to results, for any number of them.

Some threads load pages, and others take parts of those to a device and finish the results. Both stay a few steps ahead
of the caller, who gets the results in order. So reading, copying, computing and writing overlap, in bounded memory.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from embedgpu.backends.base import Backend
from embedgpu.core.encoder import Encoder
from embedgpu.core.texts import Texts
from embedgpu.prediction import ranking
from embedgpu.prediction.batches import Batch
from embedgpu.prediction.cold_start import cold_start
from embedgpu.prediction.encoder import CutTexts, DeviceEncoder, Devices
from embedgpu.prediction.feeds import Feed, Inputs, Loader, Page, stretches
from embedgpu.prediction.plain import PlainBackend
from embedgpu.system.threads import Cores, eager_map
from embedgpu.system.window import Window

T = TypeVar("T", covariant=True)
R = TypeVar("R")
SMALLEST_PAGE, LARGEST_PAGE = 1 << 18, 1 << 25
_PAGE_BYTES_OF_ALL_THREADS = 1 << 28
_BYTES_UNDER_WAY = 3 << 28  # In the pages of all the feeds of a job.
_PAGE_FOR_HOST_WORK = 1 << 23  # Without a GPU. It is held as its records, their texts and their results.
_THREADS_THAT_COPY = 4  # They keep a GPU fed. More would queue for the GIL, and pin more memory.
_SHORTEST_PART, _LONGEST_PART = 0.002, 0.1  # In seconds: worth a thread's while, and soon interrupted.
_FEWEST_QUERIES, _ENOUGH_QUERIES = 32, 512  # To share the cost of passing over many candidates.
_COPYING_SPEED = 8e9  # Bytes a second, to a GPU.


class Cost(NamedTuple):
    """What a question takes, roughly. Times are those of one core."""

    seconds_per_byte: float
    seconds_per_query: float
    numbers_per_byte: int  # Features that the host lists. There are none if the device reads the text.
    numbers_per_query: int
    table_bytes: int


class Question(Protocol[T]):
    """`size` is that of all the inputs, in bytes, as far as it is known."""

    @property
    def encoder(self) -> Encoder: ...

    def cost(self, size: int) -> Cost: ...

    def read(self, inputs: Inputs) -> Batch: ...

    def on(self, encoder: DeviceEncoder, size: int) -> Callable[[Batch], T]: ...


class Ask(NamedTuple, Generic[T]):
    """A question to one model."""

    devices: Devices
    question: Question[T]
    inputs_of: Callable[[Page], Inputs] = operator.attrgetter("inputs")


def cost_of(asks: Sequence[Ask[Any]], size: int) -> Cost:
    return Cost._make(map(sum, zip(*(ask.question.cost(size) for ask in asks), strict=True)))


class Team(NamedTuple):
    """What the feeds of a job share."""

    cores: Cores
    window: Window
    size: int = 0  # The bytes of them all, roughly. They also share the start of a GPU.

    @classmethod
    def of(cls, threads: int, size: int = 0) -> "Team":
        return cls(Cores(threads), Window(2 * threads + 2, _BYTES_UNDER_WAY), size)


class _Part(NamedTuple):
    page: Page
    ends_page: bool
    size: int  # These two describe the whole job, as far as it was known when the part was cut.
    cpu_seconds: float


class Pipeline(Generic[T]):
    """Some questions about one feed, which is read once for them all."""

    def __init__(
        self, asks: Sequence[Ask[T]], device: str | None, feed: Feed, team: Team | None = None, *,
        has_host_work: bool = False,
    ) -> None:  # fmt: skip
        """`has_host_work` says that loading or finishing does more than copy bytes."""
        self._asks, self._feed, self._has_host_work = asks, feed, has_host_work
        self._devices = asks[0].devices
        self._device = self._devices.resolve(device)
        self._cores, self._window, job_size = team or Team.of(self._devices.threads)
        self._size, self._cpu_seconds = max(feed.size, job_size), 0.0
        self._backend = self._choose(0)
        host_reads = cost_of(asks, self._size).numbers_per_byte or any(ask.question.encoder.host_cutter for ask in asks)
        if self._backend.lane_speed > 1 and not (has_host_work or host_reads):
            self._cores, self._window, _ = Team.of(min(self._cores.share, _THREADS_THAT_COPY))

    def _choose(self, queries_per_byte: float) -> Backend:
        """The estimate only grows, so `auto` moves to a GPU at most once."""
        cost = cost_of(self._asks, self._size)
        seconds = self._size * (cost.seconds_per_byte + queries_per_byte * cost.seconds_per_query)
        saved = seconds / self._devices.threads - (self._size + cost.table_bytes) / _COPYING_SPEED
        self._cpu_seconds = max(self._cpu_seconds, saved)
        return self._devices.run(self._device, self._cpu_seconds, lambda encoder: encoder.backend)

    def _page_size(self) -> int:
        """A little under a buffer's size, to leave room for the end of a line."""
        threads = self._cores.count
        largest = _PAGE_BYTES_OF_ALL_THREADS // threads
        if self._has_host_work:  # With a GPU, the limit is Python's time for each page.
            largest = LARGEST_PAGE if self._backend.lane_speed > 1 else min(largest, _PAGE_FOR_HOST_WORK)
        share = self._size // (2 * threads) if self._feed.size else largest
        size = max(SMALLEST_PAGE, min(share, largest, LARGEST_PAGE))
        return 7 * (1 << size.bit_length() - 1) // 8

    def _load(self, loader: Loader) -> Page:
        return loader(self._backend.buffers.take)

    def _parts(self, pages: Iterable[Page], drop_empty: Callable[[], object] = int) -> Iterator[_Part]:
        """Cut so that every thread has work, and so that a part's results are small."""
        seen_bytes = seen_inputs = 0
        threads = self._cores.count
        for page in pages:
            count, lengths = page.inputs.size, page.inputs.lengths
            if not count:
                drop_empty()
                continue
            page = page._replace(before=seen_inputs)
            size = int(lengths.sum()) + count
            seen_bytes += size
            seen_inputs += count
            self._size = max(self._size, seen_bytes)
            self._backend = self._choose(count / size)
            cost, queries = cost_of(self._asks, self._size), self._size * count / size
            whole = self._size * cost.seconds_per_byte + queries * cost.seconds_per_query
            seconds = min(max(whole / (4 * threads), _SHORTEST_PART), _LONGEST_PART) * self._backend.lane_speed
            least_queries = min(max(queries / threads, _FEWEST_QUERIES), _ENOUGH_QUERIES)
            numbers = ranking.NUMBERS_PER_BATCH / 2
            per_byte = max(cost.seconds_per_byte / seconds, cost.numbers_per_byte / numbers)
            per_query = max(min(cost.seconds_per_query / seconds, 1 / least_queries), cost.numbers_per_query / numbers)
            is_small = size * per_byte + count * per_query <= 1
            for rows in [slice(0, count)] if is_small else stretches(lengths * per_byte + per_query, 1):
                yield _Part(page.take(rows), rows.stop == count, self._size, self._cpu_seconds)

    def _starts_cold(self, question: Question[T], batch: Batch, part: _Part) -> bool:
        if not isinstance(batch.queries, Texts) or self._device.startswith("gpu"):
            return False
        if question.encoder.sums_rows and cold_start.takes(part.size):
            return True
        cold_start.end()
        return False

    def _answer(self, ask: Ask[T], part: _Part, *, is_alone: bool) -> T:
        devices, question, inputs_of = ask
        batch = question.read(inputs_of(part.page))

        def work(encoder: DeviceEncoder) -> T:
            answer = question.on(encoder, part.size)  # What all parts share is made with all threads.
            with contextlib.nullcontext() if is_alone else encoder.backend.lane():
                return answer(batch)

        if self._starts_cold(question, batch, part):
            return work(devices.on(PlainBackend(threads=1)))
        cutter = question.encoder.host_cutter
        if cutter and isinstance(batch.queries, Texts):  # Now, since a GPU has fewer streams than we have threads.
            batch = batch._replace(queries=CutTexts(cutter.cut(batch.queries)))
        return devices.run(self._device, part.cpu_seconds, work)

    def warm_up(self) -> None:
        """Put the models on the device. While many threads are reading, that takes three times as long."""
        part = _Part(Page(Texts.of([b"word"])), True, self._size, self._cpu_seconds)
        for ask in self._asks:
            self._answer(ask, part, is_alone=False)

    def _overlapped(self, loaders: Iterable[Loader], page_size: int, answer: Callable[[_Part], R]) -> Iterator[R]:
        """A page has its place in the window from when it is loaded until the caller has taken its last result."""

        def admitted() -> Iterator[Loader]:
            for loader in loaders:
                self._window.take(user)
                yield loader

        with self._window.user(page_size) as user:
            give_back = functools.partial(self._window.give_back, user)
            parts = self._parts(eager_map(self._load, admitted(), self._cores), give_back)
            for result, ends_page in eager_map(lambda part: (answer(part), part.ends_page), parts, self._cores):
                yield result
                if ends_page:
                    give_back()

    def results(self, finish: Callable[[Page, list[T]], R]) -> Iterator[R]:
        """`finish` gets each part with its answers, on any thread."""

        def answer(part: _Part, is_alone: bool = False) -> R:
            return finish(part.page, [self._answer(ask, part, is_alone=is_alone) for ask in self._asks])

        page_size = self._page_size()
        loaders = self._feed.loaders(page_size)
        if self._cores.count == 1:  # As in a worker process, the backend must not spread out either.
            return map(answer, self._parts(map(self._load, loaders)))
        if not (isinstance(loaders, list) and len(loaders) == 1):
            return self._overlapped(loaders, page_size, answer)
        parts = list(self._parts(map(self._load, loaders)))
        if len(parts) <= 1:
            return (answer(part, is_alone=True) for part in parts)
        return eager_map(answer, parts, self._cores)
