"""Models as Hugging Face keeps them: folders, here or on its hub. Only a name with hf:// is looked up there."""

import os
from pathlib import Path

from embedgpu.errors import ModelFileError
from embedgpu.system.extras import imported
from embedgpu.system.paths import FilePath

PREFIX = "hf://"
_FILES_OF_A_MODEL = "model.safetensors", "tokenizer*.json", "config*.json", "modules.json"


def is_on_hub(path: FilePath) -> bool:
    return os.fspath(path).startswith(PREFIX)


def files_of_model(path: FilePath) -> list[Path]:
    """Those that make up the model in a folder. Any other path has none."""
    folder = Path(path)
    if not (os.path.exists(folder / "tokenizer.json") or os.path.exists(folder / "modules.json")):  # noqa: PTH110
        return []
    return [file for pattern in _FILES_OF_A_MODEL for place in ("", "*/") for file in folder.glob(place + pattern)]


def downloaded(path: FilePath, patterns: list[str]) -> Path:
    """A local path as it is. For hf://OWNER/NAME or hf://OWNER/NAME@REVISION, a folder with the matching files."""
    if not is_on_hub(path):
        return Path(path)
    hub = imported("huggingface_hub", "A name on the hub", extra="static")
    name, _, revision = os.fspath(path).removeprefix(PREFIX).partition("@")
    try:
        return Path(hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # Its kinds differ between its versions, and some come from its HTTP client.
        raise ModelFileError(f"'{path}' cannot be downloaded: {error}") from error
