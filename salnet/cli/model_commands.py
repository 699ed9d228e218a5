"""`salnet add`, `threshold`, `calibrate` and `export`, and what commands on a saved model share."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import salnet
from salnet.data.images.loading import is_image_file
from salnet.data.labels.directories import merge_splits, read_tree
from salnet.data.scanning import format_excluded_files
from salnet.model.classifier import STALE_CALIBRATION_MESSAGE, Classifier
from salnet.utils.devices import select_device
from salnet.utils.errors import SalnetError
from salnet.utils.files import check_writable
from salnet.utils.progress import console, error_console, print_lines


def load_model(arguments: Namespace) -> Classifier:
    """Load `arguments.model` on `arguments.device`, reporting a fallback to the CPU on stderr."""
    device, fallback_reason = select_device(arguments.device)
    if fallback_reason:
        error_console.print(fallback_reason)
    return salnet.load(arguments.model, device)


def check_output_file(path: Path | None, option: str) -> None:
    """Refuse an unwritable `path`, or an input: `--csv *.jpg` must not replace an image."""
    if path and path.is_file() and (path.suffix == ".safetensors" or is_image_file(path)):
        raise SalnetError(f"{option} {path} would overwrite an image or a model.")
    if path:
        check_writable(path)


def _check_new_model(path: Path) -> None:
    if path.exists():
        raise SalnetError(f"{path} already exists. Choose another --output.")
    check_writable(path)


def add_images(arguments: Namespace) -> None:
    """Run `salnet add`."""
    model = load_model(arguments)
    _check_new_model(arguments.output)
    default_class = model.classes[0] if model.head.is_one_class else None
    tree = read_tree(arguments.directory, model.classes, default_class)
    print_lines(format_excluded_files(tree.excluded_files))
    paths_by_class = tree.parts.get("train") or merge_splits(tree)
    labels = [name for name, paths in paths_by_class.items() for _ in paths]
    class_count = len(model.classes)
    model.add([path for paths in paths_by_class.values() for path in paths], labels)
    salnet.save(model, arguments.output)
    summary = f"{len(labels)} image(s) and {len(model.classes) - class_count} class(es)"
    console.print(f"Added {summary}. Wrote {arguments.output}")


def set_threshold(arguments: Namespace) -> None:
    """Run `salnet threshold`."""
    _check_new_model(arguments.output)
    model = salnet.load(arguments.model)
    label, thresholds = arguments.label, model.decision.thresholds.clone()
    has_label = model.decision.multilabel and label in model.classes
    if label and (arguments.value is None or not has_label):
        raise SalnetError(f"--label {label} needs --value, and a multi-label model of that class.")
    with _save_decision(model, arguments.output, "its held-out scores"):
        model.set_threshold(arguments.recall, arguments.false_alarm_rate, arguments.value)
        if label:
            thresholds[model.classes.index(label)] = arguments.value
            model.decision.thresholds = thresholds


def calibrate_model(arguments: Namespace) -> None:
    """Run `salnet calibrate`."""
    from salnet.cli.labelled_data import load_labelled_samples  # imports Hydra

    _check_new_model(arguments.output)
    rates = salnet.DecisionSettings(arguments.recall, arguments.false_alarm_rate)
    model, settings = load_model(arguments), salnet.DecisionSettings.from_argument(rates)
    with _save_decision(model, arguments.output, "these images"):
        model.calibrate_samples(load_labelled_samples(model, arguments), settings)


@contextmanager
def _save_decision(model: Classifier, path: Path, subject: str) -> Iterator[None]:
    """Save `model` after the block, and print its rates on `subject` and the block's warnings."""
    from salnet.report.decisions import format_decision, summarize_decision  # imports scikit-learn

    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    salnet.save(model, path)
    if model.is_calibration_stale:  # so its held-out scores describe other weights
        print_lines([f"Threshold {model.decision.threshold:.3f}.", STALE_CALIBRATION_MESSAGE])
    elif (decision := model.decision).has_alarm:
        groups = decision.held_groups.tolist()
        summary = summarize_decision(model, decision.held_scores, decision.held_targets, groups)
        print_lines(format_decision(summary, subject))
    print_lines(f"Warning: {warning.message}" for warning in caught)
    console.print(f"Wrote {path}")


def export_model(arguments: Namespace) -> None:
    """Run `salnet export`."""
    model = salnet.load(arguments.model)
    size = salnet.export(model, arguments.file, arguments.size)
    height, width = size or ("H", "W")
    console.print(f"Wrote {arguments.file}, for uint8 images [B, 3, {height}, {width}].")
    if size and not arguments.size:
        console.print("That is the training images' median size. --size H W selects another.")
    if model.is_calibration_stale:
        console.print(f"Warning: {STALE_CALIBRATION_MESSAGE}")
    elif model.decision.slope.isnan():
        console.print("This model is not calibrated, so `probabilities` only follows the scores.")
