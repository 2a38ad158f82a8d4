"""A recommender as plain values, for a pickle, and those as an `.npz` file that has no pickle in it."""

import io
import itertools
import json
import os
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError, ModelFileError
from embedgpu.formats.contents import Damaged, require_known_version
from embedgpu.model import Model
from embedgpu.recommend.factors import Factors, ItemState
from embedgpu.recommend.features import FeatureTable
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import Columns
from embedgpu.recommend.new_items import FeatureMap, Projection
from embedgpu.tabular.ids import Ids

State = dict[str, Any]
# Version 2 added the names of the table's columns, `Projection`, and to a pickle its checksum. Version 3 added the
# order and the repeats of histories, trained features, and what further training needs.
VERSION = 3
_TABLES = "user_features", "item_features"
_SQUARES_PER_USER = 8.0  # About what Adagrad sums for a row over a fit, for each of its item's users, times dim.
_DESCRIPTION = "embedgpu_recommender"  # The array that has, as JSON, all that is no array.
# `zipfile` raises RuntimeError for a member that claims to be encrypted, or compressed in an unknown way.
_ARCHIVE_FAILURES = ValueError, TypeError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error


def with_ending(path: Any) -> str:
    return os.fspath(path).removesuffix(".npz") + ".npz"


def state_of(fixed: dict[str, Any], factors: Factors | None) -> State:
    state: State = {"version": VERSION, "fixed": fixed}
    if not factors:
        return state
    histories, columns = factors.histories, factors.columns
    state |= {"users": factors.users.stored(), "items": factors.items.stored(), **factors.state._asdict()}
    state |= {
        name: getattr(factors, name) for name in ("usual_weight", "inputs", "outputs", "keywords", "latest_times")
    }
    state |= {"columns": columns.names, "time_columns": columns.times, "time_format": columns.time_format}
    state |= {"data": histories.weights, "indices": histories.items, "indptr": histories.starts}
    state |= {name: getattr(histories, name) for name in ("moments", "repeats") if getattr(histories, name).any()}
    for prefix in _TABLES:
        table = getattr(factors, prefix)
        if table:
            parts = {name: getattr(table, name) for name in ("idf", "vectors", "squares")} | {
                "names": table.names.stored()
            }
            parts |= {name: getattr(table.matrix, name) for name in ("data", "indices", "indptr")}
            state |= {f"{prefix}_{name}": value for name, value in parts.items()}
    if factors.feature_map:
        state["feature_weights"], state["feature_scale"], encoder = factors.feature_map
        if isinstance(encoder, Projection):
            state["feature_columns"], state["feature_vectors"] = encoder
        elif encoder:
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


def _matrix_in(state: State, prefix: str, shape: tuple[int, int]) -> Any:
    matrix = sparse.csr_array(tuple(state[prefix + name] for name in ("data", "indices", "indptr")), shape, np.float32)
    matrix.check_format()
    return matrix


def _floats_in(state: State, name: str, *shape: int) -> np.ndarray:
    if state[name].shape != shape:
        raise Damaged(f"its {name.replace('_', ' ')} do not fit its ids")
    return np.asarray(state[name], np.float32)


def _histories_in(state: State, shape: tuple[int, int]) -> Histories:
    histories = Histories.of_matrix(_matrix_in(state, "", shape))
    for name in {"moments", "repeats"} & state.keys():
        getattr(histories, name)[:] = state[name]
    return histories


def _feature_table_in(state: State, prefix: str, owners: int, dim: int) -> FeatureTable | None:
    if f"{prefix}_names" not in state:
        return None
    names = Ids.restored(state[f"{prefix}_names"])
    return FeatureTable(
        role=prefix.removesuffix("_features"),
        names=names,
        idf=_floats_in(state, f"{prefix}_idf", len(names)),
        matrix=_matrix_in(state, f"{prefix}_", (owners, len(names))),
        vectors=_floats_in(state, f"{prefix}_vectors", len(names), dim),
        squares=_floats_in(state, f"{prefix}_squares", len(names)),
    )


def _item_state_in(state: State, histories: Histories, outputs: np.ndarray) -> ItemState:
    """For files before version 3 it is estimated. Their items without interactions have vectors from features."""
    items, dim = outputs.shape
    if state["version"] >= 3:
        return ItemState(_floats_in(state, "lengths", items), _floats_in(state, "squares", 2, items))
    counts = np.bincount(histories.items, minlength=items) * outputs.any(axis=1)
    squares = np.tile(counts * _SQUARES_PER_USER / dim, (2, 1))
    return ItemState((counts > 0).astype(np.float32), squares.astype(np.float32))


def _factors_in(state: State) -> Factors | None:
    if "users" not in state:
        return None
    users, items, dim = Ids.restored(state["users"]), Ids.restored(state["items"]), state["keywords"]["dim"]
    histories = _histories_in(state, (len(users), len(items)))
    inputs, outputs = (_floats_in(state, name, len(items), dim) for name in ("inputs", "outputs"))
    item_features = _feature_table_in(state, "item_features", len(items), dim)
    feature_map = None
    if item_features:
        feature_map = FeatureMap(state["feature_weights"], state["feature_scale"])
    elif any(name.startswith("feature_") for name in state):
        feature_map = FeatureMap(state["feature_weights"], None, _feature_encoder_in(state))
    return Factors(
        users=users,
        items=items,
        histories=histories,
        usual_weight=state["usual_weight"],
        inputs=inputs,
        outputs=outputs,
        state=_item_state_in(state, histories, outputs),
        keywords=state["keywords"],
        columns=Columns(state.get("columns", {}), state.get("time_columns", []), state.get("time_format", "")),
        latest_times=None if state.get("latest_times") is None else state["latest_times"].reshape(len(users)),
        user_features=_feature_table_in(state, "user_features", len(users), dim),
        item_features=item_features,
        feature_map=feature_map,
    )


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
