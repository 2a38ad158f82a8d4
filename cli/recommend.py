"""`embedgpu recommend`: fit or update a model, and write each user's best items or each item's neighbours."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from embedgpu.cli.commands import RecommendFlags
from embedgpu.cli.flags import Arguments, UsageError
from embedgpu.config.histories import OWN_SETTINGS, RECOMMENDER_SETTINGS
from embedgpu.console.streams import remark, say
from embedgpu.system import atomic, extras, folders
from embedgpu.system.paths import FilePath
from embedgpu.training.bar import can_show_bar

if TYPE_CHECKING:
    from embedgpu.recommend import Recommender

log = logging.getLogger("embedgpu")
_OF_THE_TABLE = "user", "item", "weight", "time", "time_format", "separator", "encoding", "header", "escape"
_OF_THE_LISTS = "items", "filter_items", "neighbours"
_RUNNING = {"device", "thread"}


def _refuse_idle(arguments: Arguments[RecommendFlags]) -> None:
    own, given = arguments.own, arguments.own_given.keys()
    if not (arguments.positional or (arguments.given.get("model") and not own.update)):
        raise UsageError("Give a table to fit or to update with, or a -model to load.")
    if not (own.output or own.test or (arguments.positional and (own.update or arguments.given.get("model")))):
        raise UsageError("Nothing would be kept. Give -output for the lists, or with a table -model.")
    settings = arguments.given.keys() & set(RECOMMENDER_SETTINGS) - _RUNNING
    if (settings or given & set(OWN_SETTINGS)) and (own.update or not arguments.positional):
        raise UsageError("Settings such as -dim belong to a new fit. A model that is loaded keeps its own.")
    if given & {"item_features", "user_features"} and not arguments.positional:
        raise UsageError("Features need a table to fit or to update with.")
    if given & set(_OF_THE_TABLE) and not (arguments.positional or own.test):
        raise UsageError("Flags such as -user describe a table, and none was given.")
    if (given & set(_OF_THE_LISTS) and not own.output) or (given & {"n", "repeats"} and not (own.output or own.test)):
        raise UsageError("Flags such as -N and -items describe the lists, which need -output.")
    if own.neighbours and "repeats" in given and not own.test:
        raise UsageError("-repeats is about users' lists, and cannot go with -neighbours.")


def _table_keywords(arguments: Arguments[RecommendFlags]) -> dict[str, Any]:
    keywords = {name: value for name, value in arguments.own_given.items() if name in _OF_THE_TABLE}
    if "," in keywords.get("time", ""):
        keywords["time"] = keywords["time"].split(",")
    return {
        name: False if name in ("weight", "time") and value == "none" else value for name, value in keywords.items()
    }


def _check_outputs(arguments: Arguments[RecommendFlags], saved: str | None, loaded: str | None) -> None:
    own, outputs = arguments.own, [arguments.own.output, saved]
    tables = [*arguments.positional, own.test, own.items, own.filter_items, own.item_features, own.user_features]
    inputs = [file.path for table in tables if table for file in folders.list_files(table).files]
    atomic.check_outputs(outputs, [*inputs, None if loaded == saved else loaded])
    for table in arguments.positional:
        atomic.check_outside(outputs, table)


def _with_bar(batches: Iterator[Any], total: int, unit: str) -> Iterator[Any]:
    with tqdm(total=total, unit=f" {unit}s", unit_scale=True, dynamic_ncols=True, disable=not can_show_bar()) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch[0]))


def _save(model: "Recommender", path: str | None) -> None:
    if path:
        model.save(path)
        remark(f"Wrote {path}.")


def _write_lists(model: "Recommender", own: RecommendFlags, output: FilePath, *, repeats: bool) -> None:
    from embedgpu.recommend import lists

    filters = {name: Path(path) for name in ("items", "filter_items") if (path := getattr(own, name))}
    if own.neighbours:
        batches, owner, owners, listed = (
            model.neighbours_in_batches(own.n, **filters),
            "item",
            model.item_ids,
            "neighbour",
        )
    else:
        batches = model.recommend_in_batches(own.n, filter_already_liked_items=not repeats, **filters)
        owner, owners, listed = "user", model.user_ids, "item"
        if repeats and own.repeats == "auto":
            log.info("users come back to items, so their lists may repeat those; -repeats 0 leaves them out")
    rows = lists.write(output, _with_bar(batches, len(owners), owner), {owner: owners, listed: model.item_ids})
    remark(f"Wrote {rows:,} rows for {len(owners):,} {owner}s to {output}.")


def run_recommend(arguments: Arguments[RecommendFlags]) -> None:
    _refuse_idle(arguments)
    extras.imported("scipy", "recommend", extra="recommend")
    from embedgpu.recommend import Recommender
    from embedgpu.recommend.storage import with_ending
    from embedgpu.tabular.writing import check_name

    own, named = arguments.own, arguments.given.get("model")
    loaded = own.update if arguments.positional else named
    saved = (named or own.update) if arguments.positional else None
    loaded, saved = (with_ending(path) if path else None for path in (loaded, saved))
    if own.output:
        check_name(own.output)
    _check_outputs(arguments, saved, loaded)

    settings = {name: value for name, value in arguments.given.items() if name in RECOMMENDER_SETTINGS}
    settings |= {name: value for name, value in arguments.own_given.items() if name in OWN_SETTINGS}
    model = Recommender.load(loaded, **settings) if loaded else Recommender(**settings)
    if arguments.positional:
        features: dict[str, Any] = {"item_features": own.item_features, "user_features": own.user_features}
        model.partial_fit(arguments.positional[0], **features, **_table_keywords(arguments))
        remark(f"The model has {len(model.user_ids):,} users and {len(model.item_ids):,} items.")
    if not loaded:
        log.info(f"its settings are {model.settings}")
        _save(model, saved)
    repeats = model.has_repeats if own.repeats == "auto" else own.repeats == "1"
    if own.test:
        scores = model.evaluate(own.test, k=own.n, filter_already_liked_items=not repeats, **_table_keywords(arguments))
        say(json.dumps(scores))
    if own.output:
        _write_lists(model, own, own.output, repeats=repeats)
    if loaded:  # An update is saved last, so that a job that has failed can simply be run again.
        _save(model, saved)
