"""Which files a command reads, and where their results go. Every name is checked before any work."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from embedgpu.errors import OutputError, SettingsError
from embedgpu.system import atomic, folders
from embedgpu.system.folders import InputFile, Listing
from embedgpu.system.paths import refuse_url
from embedgpu.system.streams import compression_named
from embedgpu.tabular.opening import format_named

log = logging.getLogger("embedgpu.data")
Naming = Callable[[str], list[str]]


class Job(NamedTuple):
    """One input and its results."""

    path: str
    size: int  # On the disk; 0 for a pipe.
    outputs: tuple[str, ...]  # An empty one is standard output.
    name: str = ""  # Its place in a folder of results. It is empty if the results were named one by one.


def _names_a_folder(target: str) -> bool:
    return target.endswith(os.sep) or (bool(target) and Path(target).is_dir())


def _placed(listings: list[Listing]) -> list[InputFile]:
    """The files, each with its name in the results.

    Of several inputs, each keeps its own last name. Where those repeat, each keeps its path below their common folder.
    """
    if len(listings) == 1:
        return listings[0].files
    paths = [os.path.abspath(listing.root or listing.files[0].path) for listing in listings]  # noqa: PTH100
    names = {path: Path(path).name for path in paths}
    if len(set(names.values())) < len(names):
        common = os.path.commonpath(paths)
        names = {path: os.path.relpath(path, common) for path in paths}
    placed = []
    for listing, path in zip(listings, paths, strict=True):
        for file in listing.files:
            placed.append(file._replace(name=os.path.normpath(Path(names[path], file.name if listing.root else ""))))
    return placed


def _lies_inside(target: str, listing: Listing) -> bool:
    """Whether a folder of results is below one of the input. One that holds inputs itself is refused."""
    if not listing.is_tree:
        return False
    place = os.path.relpath(os.path.realpath(target), os.path.realpath(listing.root))
    if place == os.curdir or any(file.name.startswith(place + os.sep) for file in listing.files):
        raise OutputError(f"Cannot write to '{target}': it is also an input. Choose a new folder.")
    return Path(place).parts[0] != os.pardir


def _refuse_shared_results(jobs: list[Job]) -> None:
    counts = Counter(os.path.normpath(output) for job in jobs for output in job.outputs)
    output, count = counts.most_common(1)[0]
    if count > 1:
        raise SettingsError(f"{count} results would be named '{output}', and would replace one another.")


def prepare_folders(jobs: list[Job], inputs: Sequence[str], other_outputs: Sequence[str] = ()) -> None:
    """Make the folders of the results, and try each once. Only a result that exists already can be an input."""
    outputs = [output for job in jobs for output in job.outputs]
    atomic.check_distinct([*filter(os.path.lexists, outputs), *other_outputs], inputs)
    for folder, output in {os.path.dirname(output): output for output in outputs}.items():  # noqa: PTH120
        atomic.make_folder(folder)
        atomic.check_output(output)


def plan(
    inputs: Sequence[str], targets: Sequence[str], naming: Naming, *, models: Sequence[str], report: str = ""
) -> list[Job]:
    """A job for each file of the inputs, with results in each of the `targets`, which are files or folders.

    `naming` gives the results for an input's place in a folder. `report` is one more file to write, or `-`.
    """
    for target in targets:
        refuse_url(target, OutputError)
    listings = list(map(folders.list_files, inputs))
    files, reports = _placed(listings), [] if report in ("", "-") else [report]
    read = [*models, *(file.path for file in files)]
    if len(inputs) == 1 and not listings[0].is_tree and not _names_a_folder(targets[0]):
        atomic.check_outputs([*targets, *reports], read)
        return [Job(files[0].path, files[0].size, tuple(targets))]
    if not all(targets) or "-" in inputs:
        raise SettingsError("Several inputs need a folder as -output, and a folder needs files as inputs.")
    for target in targets[1:]:
        if not _names_a_folder(target) and (format_named(target) or compression_named(target)):
            raise SettingsError(f"-output is a folder, so '{target}' would be one too. Name a folder.")
    for listing in listings:
        if listing.passed_over:
            log.info(f"passed over {folders.describe(listing.passed_over)}")
    inside = {target for target in targets for listing in listings if _lies_inside(target, listing)}
    jobs = []
    for file in files:
        outputs = [os.path.join(target, name) for target in targets for name in naming(file.name)]  # noqa: PTH118
        jobs.append(Job(file.path, file.size, tuple(outputs), file.name))
    _refuse_shared_results([*jobs, Job("", 0, tuple(reports))])
    prepare_folders(jobs, read, reports)
    atomic.check_outputs(reports)
    for target in inside:
        mark = Path(target, folders.RESULTS_MARK)
        atomic.make_folder(mark.parent)
        atomic.touch(mark)
    return jobs
