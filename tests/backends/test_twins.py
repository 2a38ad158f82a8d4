"""What Python and CUDA both define agrees, and the emulator notices a kernel that is wrong."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embedgpu
from embedgpu import cli, cuda_kernels, datasets

KERNELS = Path(cuda_kernels.__file__).parent
# Constants are paired by name, so without this list one that is renamed on one side would no longer be compared.
SHARED = """
    ADAGRAD_EPSILON BAG_BYTES BLANK BREAK BY_SIGMOID BY_SOFTMAX CBOW CHANCE_OFFSET CHANGES CHANGE_EXTRAS CLASS_BITS
    CODES CODE_BITS COMPOSES CONTINUES CUT_BYTES DAMAGED EMPTY ENDING_BYTES END_TOKEN_SIZE ENTRY_SHIFT ESCAPED_BYTES
    EXAMPLES FEWEST_REMEMBERED FIRST_JOINER FNV_PRIME FNV_START FOR_LIBRARY FULL_SOFTMAX GOLDEN HIERARCHICAL_SOFTMAX
    HINGE INDEX_STEP INPUT_BYTES KEY_MULTIPLIER KEY_TILE KNOWN LAST_JOINER LEAST_CHANCE LOAD_BUDGET LONGEST_NGRAM
    LOSS_GRID MIX_A MIX_B MOST_ERROR_PER_ANSWER NEGATIVE_DRAWS NEGATIVE_SAMPLING NGRAM_MULTIPLIER NO_ITEM NO_WORD
    ONE_ITEM ONE_VS_ALL ORDER PLACE_STEP PRUNING_MARGIN RAW REMEMBERED_WAVES ROTATION SAMPLED_SOFTMAX SCORE_BUDGET
    SEGMENT_BYTES SIDE SIGMOID_REACH SIGMOID_STEPS SKIPGRAM SMALLEST_NORM SMALLEST_SCORE_GRAD STARSPACE SUPERVISED
    TABLED_CODES TERMS TO_TARGET UNKNOWN USABLE CERTAIN MASKED_SOFTMAX NEWCOMER_ODDS NEXT_ITEMS RECENT_ITEMS
    ELEMENT_EPSILON TRIPLE_SOFTMAX
"""


def cuda_constants():
    """The name and value of each constant that needs no macro, and of each member of an enum."""
    source = re.sub(r"//.*", "", "".join(path.read_text() for path in KERNELS.glob("*.cu*")))
    for declarations in re.findall(r"^constexpr \w+ ([^;(]*=[^;]*);", source, re.MULTILINE):
        for name, value in re.findall(r"(\w+) = ([^,]+)", declarations):
            value = re.sub(r"0x1p(\d+)f", r"2**\1", value)
            value = re.sub(r"(?<=[\d.])f\b|(?<=[\dA-F])(u|ull)\b", "", value)
            if not re.search(r"\b[A-Za-z_]", value):
                yield name, eval(value)
    for members in re.findall(r"^enum \w+ {([^=}]*)}", source, re.MULTILINE):
        yield from ((name.strip(), number) for number, name in enumerate(members.split(",")))


def python_constants():
    """Each name in capitals, without a leading underscore, and its value."""
    for path in Path(embedgpu.__file__).parent.glob("*/**/*.py"):
        parts = path.relative_to(Path(embedgpu.__file__).parent.parent).with_suffix("").parts
        if parts[1] in ("backends", "compiled", "config", "core", "planning", "text"):
            for name, value in vars(importlib.import_module(".".join(parts))).items():
                if name.isupper() and isinstance(value, int | float | np.number):
                    yield name.lstrip("_"), value


def test_constants_of_the_same_name_agree():
    in_python = list(python_constants())
    for name, value in cuda_constants():
        for twin in (twin for twin_name, twin in in_python if twin_name == name):
            assert twin == (np.float32(value) if isinstance(twin, np.float32) else value), name


def test_no_shared_constant_has_lost_its_twin():
    paired = dict(cuda_constants()).keys() & dict(python_constants()).keys()
    assert set(SHARED.split()) - paired == set(), "these are no longer defined by the same name in Python and CUDA"
    assert paired - set(SHARED.split()) == set(), "add these to SHARED"


BUGS = {
    "arithmetic": ("subwarp.cuh", "fmaf(a, x.w, sum.w)", "fmaf(a, x.z, sum.w)"),
    "a missing barrier": ("train.cu", "    score(tile);\n    __syncthreads();", "    score(tile);"),
    "none": ("subwarp.cuh", "#pragma once", "#pragma once"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_emulator_finds_a_planted_bug(bug, request):
    if not request.config.getoption("--emulate"):
        pytest.skip("needs --emulate")
    # Laid out as in the checkout, the copy shares its compiled code.
    for package in (embedgpu, cli, cuda_kernels, datasets):
        shutil.copytree(package.__path__[0], package.__name__.removeprefix("embedgpu."))
    name, right, wrong = BUGS[bug]
    path = Path("cuda_kernels", name)
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    test = Path(__file__).with_name("test_step.py::test_parallel_step[gpu-100-60-hinge]")
    command = [sys.executable, "-m", "pytest", "--emulate", "-p", "no:cacheprovider", test]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert ("1 passed" if bug == "none" else "Not equal to tolerance") in report
