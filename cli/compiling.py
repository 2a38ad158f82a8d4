"""`embedgpu compile`: filling the caches in advance, as while a container's image is built."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import embedgpu
from embedgpu.backends.cpu.dense import train_waves
from embedgpu.cli import warm_up
from embedgpu.cli.flags import Arguments
from embedgpu.compiled.background import Compiler
from embedgpu.compiled.cache import numba_cache_folder
from embedgpu.compiled.jit import is_cached
from embedgpu.console.streams import say
from embedgpu.prediction.calibrated import labels_texts
from embedgpu.system.threads import available_cores

_MOST_READERS = 4  # Processes for the pieces that read text. Each compiles the reader again.


def _share_out(cores: int) -> list[range]:
    """The numbers of the pieces for each process."""
    if cores == 1:
        return []
    steps = [range(2)] if cores < 4 else [range(1), range(1, 2)]
    readers = min(_MOST_READERS, cores - len(steps))
    return steps + [range(2 + first, len(warm_up.ON_THE_CPU), readers) for first in range(readers)]


@contextlib.contextmanager
def compiling_on_all_cores() -> Iterator[None]:
    """While the block runs, other processes fill an empty cache with the CPU's code. Its end waits for them."""
    shares = [] if is_cached(train_waves) else _share_out(available_cores())
    compilers = [Compiler(warm_up.__name__, *map(str, share)) for share in shares]
    for compiler in compilers:
        compiler.start()
    yield
    for compiler in compilers:
        compiler.wait()


def trial(where: str) -> str:
    """Train, save, load and test a tiny model, and compile all other work on that device too."""
    start = time.perf_counter()
    if where == "cpu":
        for piece in (warm_up.check_training, *warm_up.ON_THE_CPU):
            warm_up.run_piece(piece, where)
    else:
        pieces = [warm_up.check_training, *warm_up.ON_ANY_DEVICE]
        with ThreadPoolExecutor(len(pieces)) as pool:  # A GPU's kernels compile side by side.
            list(pool.map(lambda piece: warm_up.run_piece(piece, where), pieces))
    return f"works: trained, saved and tested in {time.perf_counter() - start:.1f} s"


def run_compile(arguments: Arguments) -> None:
    start, device = time.perf_counter(), arguments.given.get("device", "auto")
    for path in arguments.positional:
        model = embedgpu.load(path, **arguments.settings)
        warm_up.ask(model)
        if labels_texts(model.predictor.model) and model.words:
            warm_up.compile_classifying(model)
    if arguments.positional:
        warm_up.compile_writers()
    else:
        with compiling_on_all_cores():
            if device.startswith("gpu"):
                trial(device)
        trial("cpu")
    say(f"Compiled into {numba_cache_folder()} in {time.perf_counter() - start:.1f} s.")
