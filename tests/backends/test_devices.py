"""Choosing a device, explaining its failures, caches, and the checks on kernel arguments."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COMMAND, read

import embedgpu
from embedgpu.backends import choice
from embedgpu.backends.gpu import backend as gpu_backend
from embedgpu.backends.gpu import device as gpu_device
from embedgpu.backends.gpu import failures
from embedgpu.backends.gpu.backend import GpuBackend
from embedgpu.backends.gpu.compiler import machine_code
from embedgpu.backends.gpu.source import kernel_parameters
from embedgpu.planning import job
from embedgpu.planning.job import plan_job
from embedgpu.system.buffers import Buffers

TRAIN = "train -trainFile train.txt -model m"


def open_with(monkeypatch, opener):
    """The real `open_gpu` remembers a GPU that has worked."""
    for module in (gpu_device, gpu_backend):
        monkeypatch.setattr(module, "open_gpu", opener)


@pytest.fixture
def broken_gpu(monkeypatch):
    """Make starting the GPU raise an error, whether or not there is one."""

    def fail_with(error, driver=12040, wheels=("cupy-cuda13x",)):
        def import_cupy():
            raise error

        monkeypatch.setattr(gpu_device, "import_cupy", import_cupy)
        open_with(monkeypatch, gpu_device.Gpu)
        monkeypatch.setattr(failures, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(failures, "cupy_distributions", lambda: dict.fromkeys(wheels, "14"))

    return fail_with


@pytest.mark.parametrize(
    ("error", "machine", "remedy"),
    [
        (ModuleNotFoundError(name="cupy"), {"wheels": ()}, "CuPy is not installed. Run pip install '.[cuda1"),
        (RuntimeError("cudaErrorInsufficientDriver"), {"driver": 0}, "no NVIDIA driver"),
        (RuntimeError("cudaErrorInsufficientDriver"), {}, "for CUDA 12.4, is too old"),
        (RuntimeError("cudaErrorNoDevice"), {}, "CUDA_VISIBLE_DEVICES"),
        (RuntimeError("Failure finding libnvrtc.so.13"), {}, "[ctk]"),
        (RuntimeError("Failed to find CUDA headers"), {}, "[ctk]"),
        (RuntimeError("nvrtc: error: invalid value for --gpu-architecture"), {}, "dropped Pascal and Volta"),
        (ImportError("undefined symbol"), {"wheels": ("cupy-cuda12x", "cupy-cuda13x")}, "several CuPy wheels"),
        (OSError(30, "Read-only file system", "cache"), {}, "CUPY_CACHE_DIR"),
        (MemoryError("Out of memory allocating 9 bytes"), {}, "out of memory"),
        (RuntimeError("cudaErrorInitializationError"), {}, "spawn"),
        (RuntimeError("cudaErrorLaunchTimeout"), {}, "watchdog"),
        (RuntimeError("something new"), {}, "something new"),
    ],
)
def test_gpu_fails_with_cause_and_remedy_and_auto_falls_back(
    cli, topics, broken_gpu, monkeypatch, error, machine, remedy
):
    broken_gpu(error, **machine)
    assert remedy in cli(f"{TRAIN} -device gpu", expect=1).err
    assert not Path("m").exists()
    monkeypatch.setattr(choice, "GPU_START_SECONDS", 0)
    assert re.search(f"^embedgpu: using the CPU: .*{re.escape(remedy)}", cli(TRAIN).err, re.M)


@pytest.mark.parametrize(
    "command",
    [
        "tune -trainFile train.txt -model m -seconds 1",
        "graph links.csv -model m.safetensors -seconds 1",
        "recommend links.csv -header 0 -model m.npz -dim 8 -epoch 1",
    ],
)
def test_a_job_of_many_runs_says_once_why_it_has_no_gpu(cli, topics, broken_gpu, command):
    broken_gpu(RuntimeError("it fell off the bus"))
    Path("links.csv").write_text("".join(f"{row // 100},{row % 199}\n" for row in range(21_000)))
    (said,) = re.findall("using the CPU.*", cli(command).err)
    assert "it fell off the bus" in said


def test_doctor_reports_a_failure(cli, broken_gpu):
    broken_gpu(RuntimeError("cudaErrorNoDevice"))
    assert re.search(
        rb"(?s)CPU .*works.*Driver.*CuPy.*NVRTC.*cache.*Test launch +failed.*sees no GPU", cli("doctor").out
    )
    cli("doctor -device gpu", expect=1)


def test_a_small_job_stays_on_the_cpu_and_never_imports_cupy(topics):
    code = f"import sys; from embedgpu.cli.main import main; main({TRAIN.split()}); sys.exit('cupy' in sys.modules)"
    err = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert re.search("using the CPU: .* less than starting a GPU", err)


@pytest.mark.parametrize(("epochs", "pays"), [(2_000, False), (10_000, True)])
def test_the_gpu_pays_for_many_examples_however_short(monkeypatch, epochs, pays):
    monkeypatch.setattr(job, "usable_threads", lambda requested: 16)
    text = "".join(f"head{i} relation{i % 9} __label__{i}\n" for i in range(1000))
    seconds = plan_job(*read(text, dim=50, epoch=epochs)).cpu_seconds
    assert (seconds > choice.GPU_START_SECONDS) == pays


@pytest.mark.gpu
def test_a_large_job_goes_to_the_gpu(cli, topics):
    assert "using GPU 0" in cli(f"{TRAIN} -epoch 10000 -thread 1").err
    assert re.search(rb"Test launch +works", cli("doctor -device gpu").out)
    assert "There is no GPU 99" in cli(f"{TRAIN} -device gpu:99", expect=1).err


@pytest.mark.gpu
def test_a_table_too_large_for_the_gpu(cli, topics, monkeypatch):
    monkeypatch.setattr(gpu_device.Gpu, "free_memory", lambda self: 1000)
    assert re.search("GPU 0 has 1 kB free.*lower -dim", cli(f"{TRAIN} -device gpu", expect=1).err)
    assert "using the CPU: A table of" in cli(f"{TRAIN} -epoch 3000 -thread 1 -maxTrainTime 1").err


@pytest.mark.gpu
def test_queries_fall_back_when_the_table_does_not_fit(topics, monkeypatch):
    model = embedgpu.train("train.txt")
    monkeypatch.setattr(choice, "GPU_START_SECONDS", -1)
    monkeypatch.setattr(gpu_device.Gpu, "free_memory", lambda self: 1000)
    assert model.predict("w3_1", k=1).labels.tolist() == [["__label__3"]]
    assert model.embed("w3_1").any()
    with pytest.raises(embedgpu.ResourceError):
        model.embed("w3_1", device="gpu")


@pytest.mark.gpu
def test_only_the_chosen_gpu_is_used_and_a_thread_keeps_its_own(topics, request):
    if not request.config.getoption("--emulate"):
        pytest.skip("needs --emulate, which shows three cards and which of them were used")
    commands = [
        "supervised -input train.txt -output m -dim 4 -epoch 1",
        "classify m.bin test.txt -output labels.tsv",
        "test m.bin test.txt",
        "embed m.bin test.txt -output vectors.npy",
    ]
    script = (
        "import cupy; from embedgpu.cli.main import main; cupy.cards = 3\n"
        f"assert not any(main([*command.split(), '-device', 'gpu:1']) for command in {commands})\n"
        "assert cupy.contexts == {1}, cupy.contexts\n"
        "cupy.set_device(2)\n"
        f"assert not main({commands[0].split()} + ['-device', 'gpu:1'])\n"
        "assert cupy.get_device() == 2 and cupy.contexts == {1, 2}, cupy.contexts"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_a_system_that_pins_no_memory_gives_the_same_answers(topics, monkeypatch):
    gpu = choice.open_backend("gpu", 1).gpu
    refusals = []

    def refuse(size):
        refusals.append(size)
        raise gpu.cupy.cuda.runtime.CUDARuntimeError(2)  # cudaErrorMemoryAllocation

    monkeypatch.setattr(gpu.cupy.cuda, "PinnedMemory", refuse)
    monkeypatch.setattr(gpu, "buffers", Buffers(gpu.pinned_bytes))
    model = embedgpu.supervised("train.txt", dim=4, lr=1, device="gpu")
    texts = Path("train.txt").read_text().splitlines() * 4
    np.testing.assert_allclose(model.embed(texts, device="gpu"), model.embed(texts, device="cpu"), atol=1e-5)
    assert refusals


def test_an_unwritable_home_stops_neither_device(topics, device):
    from embedgpu.compiled.cache import numba_cache_folder

    unset = ("XDG_CACHE_HOME", "EMBEDGPU_CACHE_DIR", "CUPY_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    # A folder under a file cannot be made, even by root. Compiled CPU code is shared, to save the wait.
    environment |= {
        "HOME": str(Path("train.txt/home").absolute()),
        "TMPDIR": str(Path.cwd()),
        "NUMBA_CACHE_DIR": str(numba_cache_folder()),
    }
    subprocess.run([*COMMAND, *TRAIN.split(), "-device", device], env=environment, check=True, capture_output=True)
    assert not list(Path().glob("embedgpu-*"))


def test_other_flags_compile_nothing_new(cli, topics):
    cli(TRAIN)
    more = (
        "-dim 37 -loss softmax -similarity dot -adagrad 0 -ngrams 2 -bucket 9 -useWeight 1 -trainWord 1 -dropoutLHS 0.1"
        " -deterministic 1 -checkpoint c"
    )
    err = subprocess.run([*COMMAND, *TRAIN.split(), *more.split()], capture_output=True, text=True, check=True).stderr
    assert "trained on" in err and "compiling" not in err


def test_doctor_compiles_every_function():
    package = Path(embedgpu.__file__).parent
    functions = [
        (".".join(path.relative_to(package.parent).with_suffix("").parts), name)
        for path in package.rglob("*.py")
        for name in re.findall(r"^@compiled\ndef (\w+)", path.read_text("utf-8"), re.MULTILINE)
    ]
    script = (
        "from importlib import import_module; from embedgpu.cli.main import main\n"
        "main(['doctor', '-device', 'cpu'])\n"
        f"print([name for module, name in {functions} if not getattr(import_module(module), name).signatures])"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert len(functions) > 20 and out.splitlines()[-1] == "[]"


def test_the_first_runs_helper_compiles_the_very_step_that_jobs_use(topics):
    script = (
        "import embedgpu; from embedgpu.backends.cpu import schedule\n"
        "from embedgpu.training import head_start, warm_up\n"
        "head_start.compiler.start(); head_start.compiler.wait(); warm_up.train_one_example()\n"
        "embedgpu.train('train.txt', device='cpu', ngrams=2, bucket=9)\n"
        "print(sum(schedule.train_tiles.stats.cache_hits.values()), len(schedule.train_tiles.signatures))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"1 1\n"


def test_kernel_arguments_are_checked():
    def device_array(dtype, contiguous=True):
        return SimpleNamespace(
            dtype=np.dtype(dtype),
            size=1,
            data=SimpleNamespace(ptr=4096),
            flags=SimpleNamespace(c_contiguous=contiguous),
        )

    key, out = kernel_parameters("inspect.cu", "probe")
    assert (key.pack(2**63).bytes, out.pack(device_array(np.uint64)).bytes) == tuple(
        each.to_bytes(8, "little") for each in (2**63, 4096)
    )
    for wrong in (device_array(np.int64), device_array(np.uint64, contiguous=False), np.zeros(1, np.uint64), None):
        with pytest.raises(TypeError, match="out must be"):
            out.pack(wrong)
    with pytest.raises(TypeError, match="integer"):
        key.pack(1.0)
    with pytest.raises(OverflowError):
        kernel_parameters("rank.cu", "project")[3].pack(2**31)


@pytest.mark.parametrize("lacking", ["runtime", "Stream"])
def test_a_cupy_that_lacks_a_name_is_explained_and_auto_falls_back(cli, topics, monkeypatch, lacking):
    """This GPU passed its test launch, and fails only in the job."""
    driver = SimpleNamespace(ctxGetCurrent=lambda: 0)
    names = {"driver": driver, "runtime": SimpleNamespace(setDevice=lambda index: None), "Stream": None}
    del names[lacking]
    gpu = gpu_device.Gpu.__new__(gpu_device.Gpu)
    gpu.buffers = None
    gpu.index, gpu.name, gpu.cupy = 0, "a card", SimpleNamespace(cuda=SimpleNamespace(**names))

    def engine(backend, job, tables):
        with backend.gpu.active():
            getattr(gpu.cupy.cuda, lacking)

    open_with(monkeypatch, lambda index: gpu)
    monkeypatch.setattr(GpuBackend, "engine", engine)
    monkeypatch.setattr(failures, "cupy_distributions", lambda: {"cupy-cuda13x": "99.0"})
    cause = f"cupy-cuda13x 99.0 may not suit embedgpu.*no attribute '{lacking}'"
    assert re.search(cause, cli(f"{TRAIN} -device gpu", expect=1).err)
    monkeypatch.setattr(choice, "GPU_START_SECONDS", 0)
    assert re.search(f"using the CPU: .*{cause}", cli(TRAIN).err)
    assert Path("m").exists()


class CountingCompiler:
    """A stand-in for NVRTC, whose machine code is its options."""

    NVRTCError, programs = OSError, 0
    getVersion, getSupportedArchs = staticmethod(lambda: (13, 0)), staticmethod(lambda: (75, 90, 120))
    createProgram, destroyProgram = staticmethod(lambda *_: []), staticmethod(list.clear)
    getCUBIN = getPTX = staticmethod(lambda program: program[-1].encode())

    def compileProgram(self, program, options):
        self.programs += 1
        program += options


def test_a_kernel_is_compiled_once_for_each_card_and_again_if_its_entry_is_damaged(monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", "kernels")
    nvrtc = CountingCompiler()
    for _ in range(2):
        targets = [machine_code(nvrtc, "source", capability) for capability in (75, 90, 130)]
        assert (targets, nvrtc.programs) == ([b"-arch=sm_75", b"-arch=sm_90a", b"-arch=compute_120"], 3)
    for entry in Path("kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert (machine_code(nvrtc, "source", 75), nvrtc.programs) == (b"-arch=sm_75", 4)
