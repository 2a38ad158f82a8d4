"""In the root of a checkout, Python sees the folders `embedgpu`, `cli` and `datasets` before any installed package."""

import os
import subprocess
import sys
from pathlib import Path

import embedgpu

ROOT = Path(__file__).parents[2]


def python_in_the_root(*words, **variables):
    return subprocess.check_output([sys.executable, *words], cwd=ROOT, env=os.environ | variables, text=True)


def test_an_installed_package_named_datasets_wins_over_our_folder(folder):
    Path("site/datasets").mkdir(parents=True)
    Path("site/datasets/__init__.py").write_text("OWNER = 'another project'")
    script = "import datasets, embedgpu.datasets.catalog as ours; print(datasets.OWNER); print(ours.__file__)"
    owner, ours = python_in_the_root("-c", script, PYTHONPATH=str(folder / "site")).splitlines()
    assert owner == "another project"
    assert Path(ours).samefile(ROOT / "datasets" / "catalog.py")


def test_the_package_runs_as_a_module():
    assert python_in_the_root("-m", "embedgpu", "--version") == f"embedgpu {embedgpu.__version__}\n"
