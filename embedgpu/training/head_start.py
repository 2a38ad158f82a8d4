"""On a first run, a second process compiles the training step into the cache while this one compiles the reader."""

import contextlib
from collections.abc import Iterator

from embedgpu.compiled.background import Compiler
from embedgpu.compiled.jit import first_compile
from embedgpu.config.settings import Settings
from embedgpu.system.threads import usable_threads

compiler = Compiler("embedgpu.training.warm_up")


@contextlib.contextmanager
def while_reading(settings: Settings) -> Iterator[None]:
    """Start it if this process begins to compile inside the block."""
    may_use_cpu = settings.epoch and not settings.device.startswith("gpu")
    is_wanted = may_use_cpu and usable_threads(settings.thread) > 1 and not settings.distributed
    first_compile.reaction = compiler.start if is_wanted else None
    try:
        yield
    finally:
        first_compile.reaction = None
