"""`embedgpu graph`: fit or update a graph, test it, and answer a file of questions."""

import json
import logging
from typing import Any

from embedgpu.cli.commands import GraphFlags
from embedgpu.cli.flags import Arguments, UsageError
from embedgpu.config.graphs import GRAPH_SETTINGS, OWN_GRAPH_SETTINGS
from embedgpu.config.specs import checked_count
from embedgpu.console.streams import remark, say
from embedgpu.distributed.group import joined
from embedgpu.formats.names import require_fitting_name
from embedgpu.graph import Graph, layouts, listing
from embedgpu.graph.reading import Triples
from embedgpu.graph.roles import LAYOUT_KEYWORDS, ROLES, TripleReading
from embedgpu.system import atomic
from embedgpu.tabular.writing import check_name

log = logging.getLogger("embedgpu")
_OF_THE_TABLES = {*ROLES, *LAYOUT_KEYWORDS}
_OF_A_NEW_FIT = {*GRAPH_SETTINGS, *OWN_GRAPH_SETTINGS, "seconds", "validation_file"} - {"device", "thread"}
_LISTED = 10


def _refuse_idle(arguments: Arguments[GraphFlags]) -> None:
    own, given, has_triples = arguments.own, (arguments.given | arguments.own_given).keys(), bool(arguments.positional)
    if not (has_triples or ("model" in given and not own.update)):
        raise UsageError("Give triples to fit or to update with, or a -model to load.")
    if not (own.test or own.queries or own.vectors or (has_triples and (own.update or "model" in given))):
        raise UsageError("Nothing would be kept. Give -test, -queries or -vectors, or with triples -model.")
    if given & _OF_A_NEW_FIT and (own.update or not has_triples):
        raise UsageError("Settings such as -dim belong to a new fit. A graph that is loaded keeps its own.")
    if bool(own.queries) != bool(own.output) or (given & {"k", "include_known"} and not own.queries):
        raise UsageError("-queries and -output go together, and -K and -includeKnown need them.")
    if "filter_by" in given and not own.test:
        raise UsageError("-filterBy needs -test.")
    if given & _OF_THE_TABLES and not (has_triples or own.test or own.queries):
        raise UsageError("Flags such as -head describe a table, and none was given.")


def _check_outputs(arguments: Arguments[GraphFlags], filters: list[str], saved: Any, loaded: Any) -> None:
    own, checkpoint = arguments.own, arguments.given.get("checkpoint")
    for table in filter(None, [own.output, own.vectors]):
        check_name(table)
    if saved:
        require_fitting_name(saved, "A graph")
    outputs = [own.output, own.vectors, saved, checkpoint]
    tables = filter(
        None, [*arguments.positional, arguments.given.get("validation_file"), own.test, own.queries, *filters]
    )
    inputs = [file for table in tables for file in layouts.all_files(table)]
    atomic.check_outputs(outputs, [*inputs, None if loaded == saved else loaded])
    for folder in arguments.positional:
        if not layouts.splits_in(folder):  # Of a folder with splits, only those are read.
            atomic.check_outside(outputs, folder)


def _save(graph: Graph, path: Any) -> None:
    if path:
        graph.save(path)
        remark(f"Wrote {path}.")


def _write_tables(graph: Graph, own: GraphFlags, k: int, names: dict[str, Any]) -> None:
    if own.queries and own.output:
        questions = Triples.of(own.queries, TripleReading.of(names, "graph", graph.columns), layouts.TEST)
        rows = listing.write_answers(own.output, graph, questions, k, include_known=own.include_known)
        remark(f"Wrote {rows:,} rows to {own.output}.")
    if own.vectors:
        listing.write_vectors(own.vectors, graph)
        remark(f"Wrote {own.vectors}.")


def run_graph(arguments: Arguments[GraphFlags]) -> None:
    _refuse_idle(arguments)
    own, values, named = arguments.own, arguments.given | arguments.own_given, arguments.given.get("model")
    loaded, saved = (own.update, named or own.update) if arguments.positional else (named, None)
    filters, k = (
        list(filter(None, values.get("filter_by", "").split(","))),
        checked_count(values.get("k", _LISTED), "-K", 1),
    )
    _check_outputs(arguments, filters, saved, loaded)
    names = {name: value for name, value in arguments.own_given.items() if name in _OF_THE_TABLES}
    names |= {role: False for role in ("relation", "weight") if names.get(role) == "none"}
    settings = {name: values[name] for name in (*GRAPH_SETTINGS, *OWN_GRAPH_SETTINGS, "seconds") if name in values}

    graph = Graph.load(loaded, **settings) if loaded else Graph(**settings)
    if loaded and arguments.positional:
        graph.partial_fit(arguments.positional[0], **names)
    elif arguments.positional:
        graph.fit(arguments.positional[0], validation=values.get("validation_file"), **names)
    with joined(values.get("distributed", "")) as group:
        if not group.leads:
            return
    if arguments.positional:
        mrr = "" if loaded or graph.validation_mrr is None else f" Its validation MRR is {graph.validation_mrr:.4f}."
        remark(f"The graph has {len(graph.entities):,} entities.{mrr}")
    if not loaded:
        log.info(f"its settings are {graph.settings}")
        _save(graph, saved)
    if own.test:
        scores = graph.evaluate(own.test, filters, **names)
        say(json.dumps(scores | {"relations": {str(name): each for name, each in scores["relations"].items()}}))
    _write_tables(graph, own, k, names)
    if loaded:  # An update is saved last, so that a job that has failed can simply be run again.
        _save(graph, saved)
