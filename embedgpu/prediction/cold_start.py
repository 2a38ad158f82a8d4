"""A first answer that does not wait for the compiler.

With an empty cache, as in a container that has just started, the CPU's fused steps take seconds to compile. The first
few small queries take the plain steps instead. If a second one comes, another process compiles meanwhile.
"""

import threading

from embedgpu.backends.cpu.piece_reading import embed_pieces
from embedgpu.backends.cpu.reading import embed_texts
from embedgpu.compiled.background import Compiler
from embedgpu.compiled.jit import has_run, is_cached
from embedgpu.text.scan import scan_text

MOST_BYTES = 1 << 15  # Of one query. Plain steps take up to a second for them.
_MOST_QUERIES = 100  # Who asks more has work that is worth waiting for.


class _ColdStart:
    """There is one for the process."""

    def __init__(self) -> None:
        self._queries, self._compiler = 0, Compiler("embedgpu.prediction.warm_up")
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        """A process that has read data to train or test on is past its start."""
        if any(map(has_run, (embed_texts, embed_pieces, scan_text))) or self._queries >= _MOST_QUERIES:
            return False
        return self._compiler.is_running if self._queries > 1 else not is_cached(embed_texts)

    def takes(self, size: int) -> bool:
        """Whether a query of so many bytes takes the plain steps."""
        with self._lock:
            if size > MOST_BYTES or not self.is_on:
                return False
            self._queries += 1
            if self._queries == 2:
                self._compiler.start()
            return True

    def end(self) -> None:
        """Call it before the fused steps are used, so that they are not compiled twice."""
        self._compiler.wait()


cold_start = _ColdStart()
