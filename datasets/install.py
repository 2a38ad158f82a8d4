"""Putting a public data set into a folder, from the user's archive, the cache or its address."""

import logging
from pathlib import Path

from embedgpu.datasets.archives import read_members
from embedgpu.datasets.catalog import Dataset
from embedgpu.datasets.download import download
from embedgpu.datasets.recipes import Splits
from embedgpu.errors import DataError, OutputError
from embedgpu.system import atomic
from embedgpu.system.caches import cache_folder
from embedgpu.system.paths import FilePath

log = logging.getLogger("embedgpu")
NOTES_FILE = "SOURCE.md"
_FILES = ("train.txt", "valid.txt", "test.txt", NOTES_FILE)


def _converted(dataset: Dataset, archive: bytes) -> Splits:
    splits = dataset.recipe(read_members(archive, dataset.members))
    for name, lines in splits.items():
        if not lines:
            raise DataError(f"it has too few examples to put any in {name}")
    return splits


def _from_file(dataset: Dataset, path: FilePath) -> Splits:
    try:
        return _converted(dataset, Path(path).read_bytes())
    except (DataError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {dataset.name} from '{path}': {cause}.") from error


def _from_address(dataset: Dataset) -> Splits:
    cached = cache_folder() / "datasets" / dataset.address.rpartition("/")[2]
    if cached.exists():
        log.info(f"using the cached archive '{cached}'")
        try:
            return _from_file(dataset, cached)
        except DataError as error:
            log.warning(f"{error} Downloading it again.")
    log.info(f"downloading {dataset.address}")
    try:
        archive = download(dataset.address)
        splits = _converted(dataset, archive)  # Only what converts is cached.
    except DataError as error:
        raise DataError(
            f"Cannot get {dataset.name} from {dataset.address}: {error}. "
            "Try again, or fetch the archive another way and give it as -archive FILE."
        ) from error
    try:
        cached.parent.mkdir(exist_ok=True)
        atomic.write_files({cached: [archive]})
    except OSError as error:
        log.warning(f"the archive is not cached: {error}")
    return splits


def _mark(dataset: Dataset) -> str:
    return f"Written by `embedgpu dataset {dataset.name}`"


def _notes(dataset: Dataset, archive: FilePath | None) -> bytes:
    origin = dataset.address if archive is None else f"the archive {Path(archive).name}"
    return (
        f"# {dataset.title}\n\n{_mark(dataset)} from {origin}. No checksum was verified.\n\n"
        f"**Credit.** {dataset.credit}\n\n**Terms.** {dataset.terms}\n\n**Conversion.** {dataset.conversion}\n\n"
        f"**Flags to train with.** `{dataset.train_flags}`\n"
    ).encode(errors="replace")


def _check_folder(dataset: Dataset, folder: Path, archive: FilePath | None) -> None:
    """Anyone's data may be called train.txt, so only this command's own files are replaced."""
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"'{folder}' is not a folder. Choose another with -output.")
    notes = folder / NOTES_FILE
    is_ours = notes.is_file() and _mark(dataset).encode() in notes.read_bytes()
    for path in (folder / name for name in _FILES if (folder / name).exists()):
        if not is_ours:
            raise OutputError(
                f"'{path}' exists and is not from `embedgpu dataset {dataset.name}`. "
                "Move it away, or choose another folder with -output."
            )
        atomic.check_output(path, [archive])


def install(dataset: Dataset, folder: Path, archive: FilePath | None = None) -> dict[Path, int]:
    """Write the data set and the notes on its source. Returns the number of examples in each file."""
    _check_folder(dataset, folder, archive)
    splits = _from_address(dataset) if archive is None else _from_file(dataset, archive)
    atomic.make_folder(folder)
    contents: dict[FilePath, list[bytes]] = {
        folder / name: [b"\n".join(lines), b"\n"] for name, lines in splits.items()
    }
    atomic.write_files(contents | {folder / NOTES_FILE: [_notes(dataset, archive)]})
    return {folder / name: len(lines) for name, lines in splits.items()}
