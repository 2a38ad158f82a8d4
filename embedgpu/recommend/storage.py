"""A recommender as plain values, for a pickle, and those as an `.npz` file that has no pickle in it."""

import io
import itertools
import json
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError, ModelFileError
from embedgpu.formats.contents import Damaged, require_known_version
from embedgpu.model import Model
from embedgpu.recommend.factors import Factors
from embedgpu.recommend.features import FeatureMap, Projection
from embedgpu.recommend.ids import Ids

State = dict[str, Any]
VERSION = 2  # It added the names of the table's columns, `Projection`, and to a pickle its checksum.
_DESCRIPTION = "embedgpu_recommender"  # The array that has, as JSON, all that is no array.
# `zipfile` raises RuntimeError for a member that claims to be encrypted, or compressed in an unknown way.
_ARCHIVE_FAILURES = ValueError, TypeError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error


def state_of(fixed: dict[str, Any], factors: Factors | None) -> State:
    state: State = {"version": VERSION, "fixed": fixed}
    if factors:
        state |= {"users": factors.users.stored(), "items": factors.items.stored()}
        state |= {name: getattr(factors, name) for name in ("usual_weight", "inputs", "outputs", "keywords", "columns")}
        state |= {name: getattr(factors.histories, name) for name in ("data", "indices", "indptr")}
    if factors and factors.feature_map:
        encoder, state["feature_weights"] = factors.feature_map
        if isinstance(encoder, Projection):
            state["feature_columns"], state["feature_vectors"] = encoder
        else:
            state["feature_reader"] = np.frombuffer(encoder.__getstate__()["file"], np.uint8)
    return state


def _checksum(state: State) -> int:
    """Of the arrays, and of what JSON can spell of the rest."""
    arrays = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    rest = state | {name: (value.dtype.str, value.shape) for name, value in arrays.items()}
    checksum = zlib.crc32(json.dumps(rest, default=lambda _: None).encode())
    for array in arrays.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def with_checksum(state: State) -> State:
    """For a pickle. An `.npz` file has checksums of its own."""
    return state | {"checksum": _checksum(state)}


def unpickled(state: State) -> tuple[dict[str, Any], Factors | None]:
    """The keywords that were fixed, and what was fitted."""
    state = dict(state)
    try:
        require_known_version(state["version"], VERSION)
        if state["version"] > 1 and state.pop("checksum") != _checksum(state):
            raise Damaged("it does not match its checksum")
        return state["fixed"], _factors_in(state)
    except ModelFileError:
        raise
    except (Damaged, ValueError, TypeError, LookupError) as error:
        raise ModelFileError(f"The pickle of a recommender cannot be loaded: {error}.") from error


def _feature_encoder_in(state: State) -> Model | Projection:
    if "feature_columns" in state:
        return Projection(state["feature_columns"], state["feature_vectors"])
    model = Model.__new__(Model)
    model.__setstate__({"file": state["feature_reader"].tobytes(), "coverage": None})
    if model.settings["use_weight"]:  # Older files keep a projection as a model whose words are the columns' numbers.
        return Projection(np.array(model.words, np.int64), model.lhs_table[: len(model.words)])
    return model


def _factors_in(state: State) -> Factors | None:
    if "users" not in state:
        return None
    users, items = Ids.restored(state["users"]), Ids.restored(state["items"])
    histories = sparse.csr_array((state["data"], state["indices"], state["indptr"]), (len(users), len(items)))
    histories.check_format()
    inputs, outputs = (np.asarray(state[name], np.float32) for name in ("inputs", "outputs"))
    if not inputs.shape == outputs.shape == (len(items), state["keywords"]["dim"]):
        raise Damaged("its vectors do not fit its items")
    feature_map = None
    if any(name.startswith("feature_") for name in state):
        feature_map = FeatureMap(_feature_encoder_in(state), state["feature_weights"])
    usual_weight, keywords, columns = state["usual_weight"], state["keywords"], state.get("columns", {})
    return Factors(users, items, histories, usual_weight, inputs, outputs, keywords, feature_map, columns)


def write(file: IO[bytes], state: State) -> None:
    lists_of_ids = [state[name] for name in ("users", "items") if isinstance(state.get(name), list)]
    for name in itertools.chain(*lists_of_ids):
        if not isinstance(name, str | int | float):
            raise DataError(f"A file keeps ids that are numbers or strings, and not {name!r}. Pickle this model.")
    arrays: State = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    description = json.dumps({name: value for name, value in state.items() if name not in arrays})
    arrays[_DESCRIPTION] = np.frombuffer(description.encode(), np.uint8)
    np.savez(file, **arrays)


def _arrays_in(file: Any) -> dict[str, np.ndarray]:
    """NumPy alone would parse an array's header unverified, and could stop before the checksum at the member's end."""
    with zipfile.ZipFile(file) as archive:
        if any(member.comment for member in archive.infolist()):  # A wrong length hides the next members in one.
            raise Damaged("its list of contents is damaged")
        return {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
            for name in archive.namelist()
        }


def read(file: Any) -> tuple[dict[str, Any], Factors | None]:
    """The keywords that were fixed, and what was fitted."""
    try:
        arrays = _arrays_in(file)
        if _DESCRIPTION not in arrays:
            raise Damaged("it is not a recommender of embedgpu's")
        state = arrays | json.loads(arrays[_DESCRIPTION].tobytes())
        require_known_version(state["version"], VERSION)
        return state["fixed"], _factors_in(state)
    except ModelFileError:
        raise
    except (Damaged, OSError) as error:
        raise ModelFileError(f"The recommender {file!r} cannot be loaded: {error}.") from error
    except _ARCHIVE_FAILURES as error:
        raise ModelFileError(f"The recommender {file!r} cannot be loaded: it is damaged, or no .npz file.") from error
