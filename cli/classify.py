"""`embedgpu classify`: each model's rule, the first pass of -top, and the summary."""

import contextlib
import json
import logging
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from embedgpu.cli.commands import ClassifyFlags
from embedgpu.cli.corpus import LoadedModel, counted, load_models, require_no_failure, run_pass, task_of
from embedgpu.cli.flags import Arguments
from embedgpu.cli.training import process_group
from embedgpu.config.settings import Flags
from embedgpu.console.streams import emit, remark
from embedgpu.curation import receipts
from embedgpu.curation.classifier import Classifier
from embedgpu.curation.jobs import Job, plan, prepare_folders
from embedgpu.curation.judge import Judge, Rule
from embedgpu.curation.opening import RecordOptions
from embedgpu.curation.summary import (
    BAD,
    FILES,
    KEPT,
    RECORDS,
    SKIPPED,
    SKIPPED_RECORDS,
    UNKNOWN,
    Counts,
    summarize,
    tables_of,
)
from embedgpu.curation.top_share import ELIGIBLE, Scorer, threshold_for
from embedgpu.distributed.group import Group
from embedgpu.errors import SettingsError
from embedgpu.system import atomic
from embedgpu.system.streams import check_level, compression_named
from embedgpu.tabular.layout import Format
from embedgpu.tabular.opening import format_named

log = logging.getLogger("embedgpu")
ByModel = Sequence[Arguments[ClassifyFlags]]
_ONLY_FOR_WRITING = {"top", "rejected", "scores_only", "score_of", "label_field", "score_field", "compress_level"}


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not (0 < share < 1 or text == "100%"):
        raise SettingsError(f"-top must be a share such as 10% or 0.1, not {text!r}.")
    return share


def _rule(arguments: Arguments[ClassifyFlags], prefix: str) -> Rule:
    own = arguments.own
    if own.top and not own.keep:
        raise SettingsError("-top needs -keep, which names the label whose scores are compared.")
    if own.top and "threshold" in arguments.given:
        raise SettingsError("-top finds the threshold, so it cannot go with -threshold.")
    return Rule(
        keep=own.keep.split(",") if own.keep else (),
        threshold=arguments.given.get("threshold", Rule().threshold),
        top=_share(own.top) if own.top else 0,
        score_of=own.score_of.split(",") if own.score_of else (),
        label_field=own.label_field or f"{prefix}label",
        score_field=own.score_field or f"{prefix}score",
    )


def _rules(paths: Sequence[str], by_model: ByModel) -> list[Rule]:
    """With several models, the fields of each start with its file's name."""
    prefixes = [Path(path).name.partition(".")[0] + "_" if len(paths) > 1 else "" for path in paths]
    rules, own, report = list(map(_rule, by_model, prefixes)), by_model[0].own, by_model[0].given.get("json")
    others = filter(None, [own.rejected, report])
    shares_stdout = not own.output and any(path == "-" or atomic.leads_to(atomic.STDOUT, path) for path in others)
    refusals = {
        "Only one model can have -top. Give the others a -threshold.": sum(bool(rule.top) for rule in rules) > 1,
        "-rejected needs -keep.": own.rejected and not any(rule.keep for rule in rules),
        "-rejected needs the name of a file or a folder.": own.rejected == "-",
        "-id needs -scoresOnly 1.": own.id and not own.scores_only,
        "The records go to standard output, so nothing else can. Give -output.": shares_stdout,
    }
    for refusal, applies in refusals.items():
        if applies:
            raise SettingsError(refusal)
    return rules


def _check_level(level: int, jobs: list[Job]) -> None:
    compressions = {compression_named(output) for job in jobs for output in job.outputs}
    for compression in filter(None, compressions):
        check_level(compression, level)
    if not any(compressions) and not any(format_named(job.path) is Format.PARQUET for job in jobs):
        log.warning("-compressLevel has no effect, since no result's name asks for compression")


@contextlib.contextmanager
def _scoring_jobs(jobs: list[Job], output: str, group: Group) -> Iterator[list[Job]]:
    """A folder of results keeps the scores, so that a later run can skip the pass, even with another share."""
    for job in jobs:
        if job.path == "-" or not Path(job.path).is_file():
            raise SettingsError(f"-top reads its input twice, and '{job.path}' is a pipe. Give a file, or -threshold.")
    if not jobs[0].name:
        with tempfile.TemporaryDirectory() as folder:
            yield [jobs[0]._replace(outputs=(str(Path(folder, "scores")),))]
        return
    folder = str(Path(output, receipts.FOLDER, "scores"))
    scoring = [job._replace(outputs=(f"{folder}/{job.name}.f32",)) for job in jobs]
    group.from_leader(lambda: prepare_folders(scoring, inputs=()))
    yield scoring


def _with_threshold(
    judges: list[Judge], options: RecordOptions, jobs: list[Job], output: str, task: object, group: Group
) -> list[Judge]:
    """The same judges, where a first pass has turned -top into a threshold."""
    (sharing,) = (judge for judge in judges if judge.rule.top)
    with _scoring_jobs(jobs, output, group) as scoring:
        counts = run_pass(Scorer(judges, options), scoring, task, group, title="scoring")
        require_no_failure(counts, jobs, ", so the share of the whole corpus is not known, and nothing was kept")
        paths = [job.outputs[0] for job in scoring]
        threshold = group.from_leader(lambda: threshold_for(sharing, paths, counts[ELIGIBLE]))
    share, labels = f"{100 * sharing.rule.top:g}%", ",".join(sharing.rule.keep)
    remark(f"The top {share} of {counted(counts[ELIGIBLE], 'record')}: -keep {labels} -threshold {threshold!r}")
    settled = Judge(sharing.predictor, sharing.rule._replace(top=0, threshold=threshold))
    return [settled if judge is sharing else judge for judge in judges]


def _sentence(counts: Counts, filters: bool) -> str:
    text = f"Classified {counted(counts[RECORDS] - counts[SKIPPED_RECORDS], 'record')}"
    if counts[FILES] > 1:
        text += f" in {counts[FILES]:,} files"
    if counts[SKIPPED]:
        text += f". Skipped {counted(counts[SKIPPED], 'file')}, done before. "
        text += f"Together they have {counted(counts[RECORDS], 'record')}"
    text += f", and kept {counts[KEPT]:,}." if filters else "."
    fate = "did not pass" if filters else "got no label"
    if counts[BAD]:
        text += f" {counted(counts[BAD], 'bad record')} {fate}."
    if counts[UNKNOWN]:
        text += f" {counted(counts[UNKNOWN], 'text')} without a known word {fate}."
    return text


def _report(counts: Counts, paths: Sequence[str], judges: list[Judge], seconds: float, report: str) -> None:
    summary, filters = summarize(counts, paths, judges, seconds), any(judge.rule.keep for judge in judges)
    remark("\n".join([_sentence(counts, filters), *tables_of(summary, filters)]))
    text = json.dumps(summary, indent=1).encode() + b"\n"
    if report == "-":
        emit(text)
    elif report:
        atomic.write_files({report: [text]})


def _classify(
    models: list[LoadedModel], rules: list[Rule], by_model: ByModel, jobs: list[Job], group: Group
) -> tuple[Counts, list[Judge]]:
    own = by_model[0].own
    fields = tuple(each.own.field or own.field for each in by_model)
    as_lines = Flags(**by_model[0].given).lines
    options = RecordOptions(fields, own.layout, as_lines, only_ids=own.scores_only, id_field=own.id)
    judges = [Judge(model.predictor, rule) for model, rule in zip(models, rules, strict=True)]
    classifier = Classifier(judges, options, own.compress_level)  # It refuses bad fields before any first pass.
    task = task_of(models, by_model)
    if any(rule.top for rule in rules):
        scoring_task = task_of(models, by_model, apart_from=_ONLY_FOR_WRITING)
        sharing = [bool(rule.top) for rule in rules]
        judges = _with_threshold(judges, options, jobs, own.output, scoring_task and (scoring_task, sharing), group)
        classifier = Classifier(judges, options, own.compress_level)
        task = task and (task, [judge.rule.threshold for judge in judges])
    return run_pass(classifier, jobs, task, group), judges


def run_classify(arguments: Arguments[ClassifyFlags]) -> None:
    own, flags, (first_model, *inputs) = arguments.own, Flags(**arguments.given), arguments.positional
    by_model = [arguments, *arguments.further]
    paths = [first_model, *(str(each.given["model"]) for each in arguments.further)]
    rules, report = _rules(paths, by_model), str(flags.json or "")
    targets = [own.output, own.rejected] if own.rejected else [own.output]
    with process_group(flags.distributed) as group:
        jobs = group.from_leader(
            lambda: plan(inputs or ["-"], targets, lambda name: [name], models=paths, report=report)
        )
        if own.compress_level:
            _check_level(own.compress_level, jobs)
        models = load_models(paths, by_model, jobs, group)
        start = time.perf_counter()
        counts, judges = _classify(models, rules, by_model, jobs, group)
    if group.leads:
        _report(counts, paths, judges, time.perf_counter() - start, report)
    require_no_failure(counts, jobs)
