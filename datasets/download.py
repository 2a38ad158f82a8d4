"""Fetching one address, whole or not at all."""

import http.client
import sys
import urllib.error
import urllib.request

from tqdm import tqdm

from embedgpu.errors import DataError

TIMEOUT_SECONDS = 30
_CHUNK_SIZE = 1 << 16


def _cause(error: object) -> str:
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return f"the server answered {error.code} {error.reason}"
    if isinstance(error, urllib.error.URLError):
        return _cause(error.reason)
    if isinstance(error, TimeoutError):
        return f"the server was silent for {TIMEOUT_SECONDS:g} seconds"
    if isinstance(error, http.client.IncompleteRead):
        return "the download was cut short"
    return getattr(error, "strerror", None) or str(error).strip()


def download(address: str) -> bytes:
    """An error's message is a clause, for the caller's sentence."""
    content = bytearray()
    try:
        with urllib.request.urlopen(address, timeout=TIMEOUT_SECONDS) as response:
            size = response.length
            with tqdm(total=size, unit="B", unit_scale=True, disable=not sys.stderr.isatty()) as bar:
                while chunk := response.read(_CHUNK_SIZE):
                    content += chunk
                    bar.update(len(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise DataError(_cause(error)) from error
    if size is not None and len(content) < size:  # Reading in parts does not notice an early end.
        raise DataError(f"the download was cut short at {len(content):,} of {size:,} bytes")
    return bytes(content)
