"""Metrics as tables and sentences, for the terminal and the page."""

import math
from itertools import groupby

from rich import box
from rich.table import Table

from salnet.data.dataset import Dataset
from salnet.model.classifier import STALE_CALIBRATION_MESSAGE, Classifier
from salnet.report.decisions import format_decision, format_shortfall
from salnet.report.metrics import Metrics
from salnet.utils.errors import format_list
from salnet.utils.progress import print_lines

METRIC_TITLES = {"auroc": "AUROC", "pointing": "pointing", "dice": "Dice"}
METRIC_TITLES |= {"pixel_auroc": "pixel AUROC", "pixel_ap": "pixel AP", "aupro": "AUPRO"}
_MAX_CONFUSION_COLUMNS = 8  # in a terminal

type Rows = list[list[str]]  # headings first


def summarize_inputs(dataset: Dataset) -> Metrics:
    """Return the `part_count`, `left_out` and `corrections` entries of metrics.json."""
    return {
        "part_count": len({sample.group for sample in dataset.samples}),
        "left_out": {key: list(map(str, paths)) for key, paths in dataset.excluded_files.items()},
        "corrections": {str(path): names for path, names in dataset.corrections.items()},
    }


def list_warnings(model: Classifier, metrics: Metrics) -> list[str]:
    """Return the reasons not to rely on `model` or its `metrics`, most important first."""
    warnings = [format_shortfall(metrics.get("decision"), model.decision.settings)]
    warnings += [STALE_CALIBRATION_MESSAGE] * model.is_calibration_stale
    per_class = metrics["per_class"]
    if missing := [name for name in per_class if math.isnan(per_class[name]["accuracy"])]:
        effect = f"means are over {len(per_class) - len(missing)} of the {len(per_class)} classes"
        if math.isnan(metrics["map"]):
            effect = "there is no mAP or accuracy to report"
        warnings.append(f"No test image has the class {format_list(missing, 5)}, so {effect}.")
    return list(filter(None, warnings))


def print_results(
    metrics: Metrics, table: Rows, summaries: dict[str, Metrics], subject: str
) -> None:
    """Print the warnings in `metrics`, `table`, and models' `summaries` on `subject`."""
    print_lines(f"Warning: {warning}" for warning in metrics["warnings"])
    print_lines(_build_terminal_tables([] if math.isnan(metrics["map"]) else table, True))
    print_lines(_build_terminal_tables(_build_metric_rows(summaries)))
    confusion = build_confusion_rows(metrics["confusion"])
    if len(confusion[0]) <= _MAX_CONFUSION_COLUMNS and len(metrics["splits"]) == 1:
        print_lines(_build_terminal_tables(confusion))
    print_lines(format_decision(metrics.get("decision"), subject))
    by_kind, split = metrics["by_kind"], " in the first split" * (len(metrics["splits"]) > 1)
    misses = [
        f"{kind} {n['missed']} of {n['images']}" for kind, n in by_kind.items() if n["missed"]
    ]
    if misses and len(by_kind) > 1:
        print_lines([f"Misses by kind{split}: {format_list(misses, 8)}."])
    if invalid := metrics["invalid_frames"]:
        summary = f"{len(invalid)} invalid frame(s){split}, counted as flagged"
        print_lines([f"{summary}: {format_list(invalid, 3)}"])


def build_confusion_rows(confusion: dict[str, dict[str, int]]) -> Rows:
    """Tabulate `confusion`, with a row for each label and a column for each result."""
    results = {result for counts in confusion.values() for result in counts}
    columns = sorted(results, key=lambda result: (result != "pass", result))
    rows = [[label, *(str(n.get(c, 0)) for c in columns)] for label, n in confusion.items()]
    return [["label", *columns], *rows]


def build_class_rows(metrics: Metrics) -> Rows:
    """Tabulate the AP and accuracy of each tested class in `metrics`, and their means."""
    entries = [*metrics["per_class"].items(), ("mean", {"ap": metrics["map"], **metrics})]
    return [["class", "AP", "accuracy"]] + [
        [name, *(_format_percent(values, key, metrics) for key in ("ap", "accuracy"))]
        for name, values in entries
        if not math.isnan(values["accuracy"])
    ]


def build_result_rows(summaries: dict[str, Metrics], row_title: str, with_accuracy: bool) -> Rows:
    """Tabulate the mAP, and perhaps the accuracy, of each model in `summaries` by level."""
    first = next(iter(summaries.values()))
    titles = {"map": "mAP"} | ({"accuracy": "accuracy"} if with_accuracy else {})
    rows = [[row_title, *(f"{title}\n{name}" for title in titles.values() for name in summaries)]]
    for level in first["levels"]:
        parts = [summary["levels"].get(level, {}) for summary in summaries.values()]
        if len(rows) == len(first["levels"]):  # the whole models, whose last levels may differ
            parts = list(summaries.values())
        cells = [_format_percent(part, key, first) for key in titles for part in parts]
        rows.append([level, *cells])
    return rows


def _build_metric_rows(summaries: dict[str, Metrics]) -> Rows:
    first = next(iter(summaries.values()))
    rows = [
        [title, *(_format_percent(summary, key, first) for summary in summaries.values())]
        for key, title in METRIC_TITLES.items()
        if not math.isnan(first.get(key, math.nan))
    ]
    return rows and [["measure", *summaries], *rows]


def _format_percent(metrics: Metrics, key: str, summary: Metrics) -> str:
    if math.isnan(metrics.get(key, math.nan)):
        return "-"
    spread = f" ± {100 * metrics['spread'][key]:.1f}" if len(summary["splits"]) > 1 else ""
    return f"{100 * metrics[key]:.1f}{spread}"


def _build_terminal_tables(rows: Rows, has_total: bool = False) -> list[Table]:
    """Return one table of `rows` or, with more than two models, one for each metric."""
    columns, tables = list(range(1, len(rows[0]))) if rows else [], []
    groups = [list(group) for _, group in groupby(columns, lambda n: rows[0][n].split("\n")[0])]
    for group in [columns] if groups and len(groups[0]) <= 2 else groups:
        tables.append(table := Table(box=box.SIMPLE_HEAD))
        for index in [0, *group]:
            table.add_column(rows[0][index], justify="right" if index else "left", overflow="fold")
        for row in rows[1:]:
            style = "bold" if has_total and row is rows[-1] else None
            table.add_row(row[0], *(row[n] for n in group), style=style)
    return tables
