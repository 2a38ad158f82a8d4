"""A recommender as plain values, for a pickle, and those as an `.npz` file that has no pickle in it."""

import json
import zipfile
from typing import IO, Any

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError, ModelFileError
from embedgpu.formats.contents import Damaged
from embedgpu.model import Model
from embedgpu.recommend.factors import Factors
from embedgpu.recommend.features import FeatureMap
from embedgpu.recommend.ids import Ids

State = dict[str, Any]
VERSION = 1
_DESCRIPTION = "embedgpu_recommender"  # The array that has, as JSON, all that is no array.


def state_of(fixed: dict[str, Any], factors: Factors | None) -> State:
    state: State = {"version": VERSION, "fixed": fixed}
    if factors:
        state |= {"users": factors.users.stored(), "items": factors.items.stored()}
        state |= {name: getattr(factors, name) for name in ("usual_weight", "inputs", "outputs", "keywords")}
        state |= {name: getattr(factors.histories, name) for name in ("data", "indices", "indptr")}
    if factors and factors.feature_map:
        reader, weights = factors.feature_map
        state |= {"feature_reader": np.frombuffer(reader.__getstate__()["file"], np.uint8), "feature_weights": weights}
    return state


def factors_in(state: State) -> Factors | None:
    if state["version"] > VERSION:
        raise ModelFileError("This recommender was written by a newer embedgpu.")
    if "users" not in state:
        return None
    users, items, feature_map = Ids.restored(state["users"]), Ids.restored(state["items"]), None
    histories = sparse.csr_array((state["data"], state["indices"], state["indptr"]), (len(users), len(items)))
    histories.check_format()
    inputs, outputs = (np.asarray(state[name], np.float32) for name in ("inputs", "outputs"))
    if not inputs.shape == outputs.shape == (len(items), state["keywords"]["dim"]):
        raise Damaged("its vectors do not fit its items")
    if "feature_reader" in state:
        reader = Model.__new__(Model)
        reader.__setstate__({"file": state["feature_reader"].tobytes(), "coverage": None})
        feature_map = FeatureMap(reader, state["feature_weights"])
    return Factors(users, items, histories, state["usual_weight"], inputs, outputs, state["keywords"], feature_map)


def write(file: IO[bytes], state: State) -> None:
    for ids in (ids for name in ("users", "items") if isinstance(ids := state.get(name), list)):
        for name in (name for name in ids if not isinstance(name, str | int | float)):
            raise DataError(f"A file keeps ids that are numbers or strings, and not {name!r}. Pickle this model.")
    arrays: State = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    description = json.dumps({name: value for name, value in state.items() if name not in arrays})
    arrays[_DESCRIPTION] = np.frombuffer(description.encode(), np.uint8)
    np.savez(file, **arrays)


def read(file: Any) -> tuple[dict[str, Any], Factors | None]:
    """The keywords that were fixed, and what was fitted."""
    try:
        with np.load(file, allow_pickle=False) as arrays:
            if _DESCRIPTION not in arrays:
                raise Damaged("it is not a recommender of embedgpu's")
            state = dict(arrays) | json.loads(arrays[_DESCRIPTION].tobytes())
        return state["fixed"], factors_in(state)
    except ModelFileError:
        raise
    except (Damaged, OSError) as error:
        raise ModelFileError(f"The recommender {file!r} cannot be loaded: {error}.") from error
    except (ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise ModelFileError(f"The recommender {file!r} cannot be loaded: it is damaged, or no .npz file.") from error
