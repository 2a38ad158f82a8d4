"""Getting the training step ready while the data is read.

For the CPU, a second process compiles it into an empty cache. For a GPU, a thread compiles or loads its kernels.
"""

import contextlib
import threading
from collections.abc import Iterator

from embedgpu.backends.choice import open_backend
from embedgpu.compiled.background import Compiler
from embedgpu.compiled.jit import first_compile
from embedgpu.config.settings import Settings
from embedgpu.errors import EmbedGPUError
from embedgpu.planning.job import Job
from embedgpu.system.threads import usable_threads

compiler = Compiler("embedgpu.training.warm_up")


def prepare_gpu(settings: Settings, job: Job | None = None, turn: int = 0) -> None:
    """A failure is left for the run itself to meet and report."""
    with contextlib.suppress(EmbedGPUError):
        device = "gpu" if settings.device == "auto" else settings.device
        open_backend(device, settings.thread, turn).prepare(settings, job)


@contextlib.contextmanager
def while_reading(settings: Settings, turn: int) -> Iterator[None]:
    """The second process starts if this one begins to compile inside the block."""
    if settings.epoch and settings.device.startswith("gpu") and not settings.init_model:
        threading.Thread(target=prepare_gpu, args=(settings, None, turn), name="embedgpu-prepare").start()
    may_use_cpu = settings.epoch and not settings.device.startswith("gpu")
    is_wanted = may_use_cpu and usable_threads(settings.thread) > 1 and not settings.distributed
    first_compile.reaction = compiler.start if is_wanted else None
    try:
        yield
    finally:
        first_compile.reaction = None
