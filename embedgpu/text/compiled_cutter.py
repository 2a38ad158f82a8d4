"""What the compiled cutters share: cutting one short text without allocating anything."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from embedgpu.core.texts import Texts

# A call that cuts one text, and its input's bytes, its input's length and its output's bytes.
# The call returns the output's length, or a negative number if only `cut` can take the text.
BoundCall = tuple[Callable[[], int], memoryview, memoryview, memoryview]


class CompiledCutter(ABC):
    def __init__(self, longest_single_text: int) -> None:
        """`_bound` has room for a text of so many bytes."""
        self._longest_single_text = longest_single_text
        self._idle: list[BoundCall] = []  # Each thread takes one of its own.

    @abstractmethod
    def cut(self, texts: Texts) -> Texts: ...

    @abstractmethod
    def _bound(self) -> BoundCall: ...

    def cut_one(self, text: bytes) -> bytes:
        if len(text) <= self._longest_single_text:
            try:
                buffers = self._idle.pop()
            except IndexError:
                buffers = self._bound()
            spell, source, stops, target = buffers
            source[: len(text)] = text
            stops[0] = len(text)
            size = spell()
            spelled = target[:size].tobytes() if size >= 0 else None
            self._idle.append(buffers)
            if spelled is not None:
                return spelled
        return self.cut(Texts.of([text])).as_list()[0]
