"""A graph as a safetensors file, which is also what its pickle holds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.errors import DataError, ModelFileError
from embedgpu.formats import framing
from embedgpu.formats.contents import Damaged, as_damage, refused_as, require_known_version
from embedgpu.formats.tensors import GRAPH_KIND
from embedgpu.graph.facts import Facts
from embedgpu.graph.fitted import Fitted
from embedgpu.graph.knowledge import Knowledge, relation_count
from embedgpu.graph.learning import Learned
from embedgpu.system.mapping import bytes_of
from embedgpu.system.paths import FilePath, refuse_url
from embedgpu.system.threads import available_cores
from embedgpu.tabular.ids import Ids

VERSION = 1
_TENSORS = "rows", "squares", "facts", "weights", "ids"


def _stored_ids(fitted: Fitted) -> list[Any]:
    return [None if ids is None else ids.stored() for ids in (fitted.entities, fitted.relations)]


def _ids_as_json(fitted: Fitted) -> np.ndarray:
    """As a tensor, since other readers limit the size of the metadata."""
    for ids in filter(None, (fitted.entities, fitted.relations)):
        if not all(issubclass(kind, str | int | float | np.number | np.bool) for kind in ids.kinds):
            kinds = " and ".join(sorted(kind.__name__ for kind in ids.kinds))
            raise DataError(f"A file keeps ids that are numbers or strings, and these are {kinds}. Pickle this graph.")
    return np.frombuffer(json.dumps(_stored_ids(fitted)).encode(), np.uint8)


def encode(fixed: dict[str, Any], fitted: Fitted, *, with_ids: bool = True) -> Iterator[Any]:
    """A pickle keeps the ids itself, so that they may be of any kind."""
    knowledge, learned = fitted.knowledge, fitted.learned
    description = {"version": VERSION, "fixed": fixed, "keywords": fitted.keywords, "columns": fitted.columns}
    tensors = {"rows": learned.rows, "squares": learned.squares, "facts": knowledge.facts.triples}
    if knowledge.weights is not None:
        tensors["weights"] = knowledge.weights
    if with_ids:
        tensors["ids"] = _ids_as_json(fitted)
    return framing.encode(
        {GRAPH_KIND: description | {"validation_mrr": fitted.validation_mrr}}, tensors, available_cores()
    )


def decode(data: np.ndarray, ids: list[Any] | None = None) -> tuple[dict[str, Any], Fitted]:
    """The keywords that were fixed, and what was fitted."""
    framed = framing.Framed(data)
    if GRAPH_KIND not in framed.metadata:
        raise Damaged("it is not a graph of embedgpu's")
    with as_damage():
        description = json.loads(framed.metadata[GRAPH_KIND])
        require_known_version(description["version"], VERSION)
        seal = framed.seal(_TENSORS)
        if seal is None:
            raise Damaged("it lacks its checksums")
        seal.verify(available_cores())
        of_entities, of_relations = ids or json.loads(framed.tensor("ids", np.uint8).tobytes())
        entities, relations = Ids.restored(of_entities), None if of_relations is None else Ids.restored(of_relations)
        knowledge = Knowledge(
            facts=Facts(framed.tensor("facts", np.int32, 2)),
            entities=len(entities),
            relations=relation_count(relations),
            is_network=relations is None,
            weights=framed.tensor("weights", np.float32) if "weights" in framed.names else None,
        )
        learned = Learned(
            framed.tensor("rows", np.float32, 2), framed.tensor("squares", np.float32), knowledge.relations
        )
        if learned.rows.shape != (2 * knowledge.relations + len(entities), description["keywords"]["dim"]):
            raise Damaged("its table does not fit its ids")
        described = (description[name] for name in ("keywords", "columns", "validation_mrr"))
        return description["fixed"], Fitted(entities, relations, knowledge, learned, *described)


def read(path: FilePath) -> tuple[dict[str, Any], Fitted]:
    refuse_url(path, ModelFileError)
    with refused_as(ModelFileError, f"The graph '{path}' cannot be loaded"), Path(path).open("rb") as file:
        if not framing.recognises(file.peek(16)):
            raise Damaged("it is not a graph of embedgpu's")
        return decode(bytes_of(file, available_cores(), mapped=False))


def pickled(fixed: dict[str, Any], fitted: Fitted | None) -> dict[str, Any]:
    if fitted is None:
        return {"fixed": fixed}
    return {"file": b"".join(encode(fixed, fitted, with_ids=False)), "ids": _stored_ids(fitted)}


def unpickled(state: dict[str, Any]) -> tuple[dict[str, Any], Fitted | None]:
    if "file" not in state:
        return state["fixed"], None
    with refused_as(ModelFileError, "The pickle of a graph cannot be loaded"):
        return decode(np.frombuffer(bytearray(state["file"]), np.uint8), state["ids"])
