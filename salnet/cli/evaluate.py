"""`salnet evaluate`."""

import json
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import salnet
from salnet.cli.labelled_data import load_labelled_dataset
from salnet.cli.model_commands import check_output_file, load_model
from salnet.data.dataset import Sample, get_fingerprints
from salnet.data.splits.duplicates import match_signatures
from salnet.features.cells import Levels
from salnet.model.classifier import Classifier
from salnet.report import comparison, results, tables
from salnet.report.metrics import compute_class_accuracy, to_json_safe
from salnet.report.outcomes import Outcomes
from salnet.report.page import PageInputs, render_page
from salnet.report.predictions import format_prediction_csv
from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import SalnetError
from salnet.utils.files import write_atomically
from salnet.utils.progress import console, print_lines, track_progress


def main(arguments: Namespace) -> None:
    """Run `salnet evaluate`."""
    _check_outputs(arguments)
    model = load_model(arguments)
    old_model = arguments.compare and salnet.load(arguments.compare, model.device)
    if old_model and (old_model.background is None) != (model.background is None):
        raise SalnetError("--compare needs a normal class in both models, or in neither.")
    dataset = load_labelled_dataset(model, arguments)
    samples = dataset.train
    seen_paths = _find_training_images(model, samples, "The model")

    scored = _score_samples(model, samples)
    outcomes = Outcomes(model, samples, scored.scores, scored.ood_scores)
    result = results.SplitResult.from_scores(model, scored, samples)
    metrics = results.summarize_splits([result], model.classes) | outcomes.summarize()
    metrics |= tables.summarize_inputs(dataset) | {"copies_of_training_images": seen_paths}
    metrics["warnings"] = tables.list_warnings(model, metrics)
    table = tables.build_class_rows(metrics)
    tables.print_results(metrics, table, {model.head.kind: metrics}, "these images")
    rows = outcomes.build_rows()
    if old_model:
        if _find_training_images(old_model, samples, "The old model"):
            metrics["warnings"].append("The old model was trained on some of these images.")
        unlabelled = [Sample(sample.path, ()) for sample in samples]  # its classes may differ
        scored = _score_samples(old_model, unlabelled)
        old = Outcomes(old_model, unlabelled, scored.scores, scored.ood_scores)
        metrics["comparison"] = summary = comparison.compare_outcomes(outcomes, old)
        print_lines([*comparison.format_comparison(summary), *comparison.format_changes(summary)])
        rows = [row | {"old_verdict": comparison.get_result(old, i)} for i, row in enumerate(rows)]

    if arguments.csv:
        _write_output(arguments.csv, format_prediction_csv(rows))
    if arguments.report:
        get_cells = partial(_encode_samples, model)
        inputs = PageInputs(arguments.model, str(arguments.data), dataset, get_cells)
        page = render_page(outcomes, metrics, inputs, DistributedContext())
        _write_output(arguments.report, page)
    if arguments.json:  # its accuracy is defined even for images of a single class
        accuracy = compute_class_accuracy(outcomes.scores, outcomes.targets).nanmean()
        content = to_json_safe(metrics | {"accuracy": float(accuracy)})
        _write_output(arguments.json, json.dumps(content, indent=2))


def _check_outputs(arguments: Namespace) -> None:
    """Refuse an output that would replace an input, such as the table of labels, or another."""
    inputs = [arguments.data, *(item.partition("=")[2] for item in arguments.overrides)]
    used = {Path(os.path.expanduser(path)).resolve() for path in inputs}
    for option in ("report", "csv", "json"):
        if path := getattr(arguments, option):
            check_output_file(path, f"--{option}")
            if path.resolve() in used:
                raise SalnetError(f"--{option} {path} would overwrite an input or another output.")
            used.add(path.resolve())


def _find_training_images(model: Classifier, samples: list[Sample], name: str) -> list[str] | None:
    if model.training_images is None:
        console.print(f"{name}'s file does not record which images it was trained on.")
        return None
    matches = match_signatures(model.training_images, get_fingerprints(samples))
    seen_groups = {sample.group for sample in compress(samples, matches)}
    paths = [str(sample.path) for sample in samples if sample.group in seen_groups]
    remark = ", which flatters its figures." if paths else "."
    console.print(f"{name} was trained on {len(paths)} of them, or on their parts{remark}")
    return paths


def _encode_samples(model: Classifier, samples: Sequence[Sample]) -> Iterator[Levels]:
    return track_progress(model.encode([s.source for s in samples]), "Testing", len(samples))


def _score_samples(model: Classifier, samples: list[Sample]) -> results.ScoredImages:
    has_masks = any(sample.mask is not None for sample in samples)
    cells = _encode_samples(model, samples)
    (batches,) = results.score_samples([model], samples, cells, has_masks)
    return results.ScoredImages.concatenate(batches)


def _write_output(path: Path, text: str) -> None:
    write_atomically(path, text)
    console.print(f"Wrote {path}")
