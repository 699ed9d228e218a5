"""The training pipeline, from labelled images to a `Classifier`."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from salnet.data.dataset import Dataset, build_targets, get_fingerprints
from salnet.data.fingerprints import fit_pixel_scale
from salnet.data.images.loading import Source, load_roi
from salnet.data.inputs import build_dataset
from salnet.data.labels.mask_loading import check_masks
from salnet.data.splits.duplicates import compute_signatures
from salnet.data.splits.normal_only import has_one_class, keep_normal_class
from salnet.data.splits.splitting import drop_unusable_validation
from salnet.data.validation import check_images
from salnet.features.base import FeatureSettings
from salnet.features.cache import TrainingFeatures
from salnet.features.registry import build_extractor
from salnet.methods.base import MethodSettings, SearchResult, TrainingCells, Trial
from salnet.methods.labels import TrainingLabels
from salnet.methods.ranking import is_at_chance
from salnet.methods.registry import get_method_type, is_one_class, resolve_settings
from salnet.model.calibration import fit_decision
from salnet.model.classifier import Classifier
from salnet.model.ood import MAX_REFERENCES, ImageSummaries, OodDetector
from salnet.model.settings import DecisionSettings
from salnet.training.mask_fitting import fit_mask_postprocessor
from salnet.training.resolution import select_one_class_scale, select_scale
from salnet.training.result import FitResult
from salnet.utils.devices import select_device, wrap_out_of_memory_errors
from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.files import get_cache_directory
from salnet.utils.runtime import Runtime
from salnet.utils.settings import SettingsLike, validate_seed
from salnet.utils.storage import compute_key

type CacheLocation = bool | str | os.PathLike[str]
ONE_CLASS_MESSAGE = "The training images are all of one class, so they train the anomaly model."


def fit(
    images: object,
    labels: object = None,
    features: SettingsLike = "backbone",
    model: SettingsLike | None = None,
    groups: Sequence[object] | None = None,
    masks: Sequence[object] | None = None,
    background: object = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    *,
    roi: Source | None = None,
    decision: DecisionSettings | Mapping[str, object] | None = None,
    cache: CacheLocation = True,
    progress: bool = False,
    process_group: ProcessGroup | None = None,
) -> Classifier:
    """Train a model on all of the images.

    Args:
        images: N paths, PIL images, arrays or tensors of any sizes; a [N, 1 or 3, H, W] tensor or
            array; or a torch `Dataset` of images, or of (image, label) pairs.
        labels: N strings or numbers. For multi-label data, N lists of them, or a 0/1 array or
            data frame [N, K]. None takes them from the `Dataset`, or else labels all "good".
        features: a kind's name, as on the command line, or its settings object.
        model: likewise, for the method. None is "saliency" or, for a single class, "anomaly".
        groups: N names. Images of one group, such as one part or patient, share a fold. Repeated
            shots of one part are joined too, unless this is "none".
        masks: N images, each marking its image's evidence, or None where there is no mask.
        background: the normal class. None takes a conventional name, such as "good" or "ok",
            and "none" takes no class.
        seed: one seed gives one model, whatever the images' order or form.
        device: where to train, and where the model stays. None is a GPU, if one works.
        roi: an image of the region of interest, with the images' aspect ratio. Pixels where it is
            black or transparent are ignored, in training and by the model.
        decision: a recall or false-alarm rate to keep, and the classes' prevalence.
        cache: True keeps features in salnet's cache directory, a path there, and False nowhere.
        progress: whether to display progress.
        process_group: ranks that share the work. Each passes all the images.

    Returns:
        The trained model, frozen and in evaluation mode.

    Example:
        >>> from salnet import SiftSettings
        >>> model = salnet.fit(images, labels, features=SiftSettings(words=16, levels=2))
        >>> model.predict(images[:2])
        ['flat', 'tall']
    """
    with use_training_mode(), open_cache_directory(cache) as cache_directory:
        decision, seed = DecisionSettings.from_argument(decision), validate_seed(seed)
        device, fallback_reason = select_device(device, training=True)
        if fallback_reason:
            warnings.warn(fallback_reason, stacklevel=2)
        runtime = Runtime(device, cache_directory, DistributedContext(process_group), progress)
        dataset = build_dataset(images, labels, groups, masks, background)
        dataset = replace(dataset, roi=load_roi(roi, "roi"))
        if model is None and has_one_class(dataset):
            runtime.log(ONE_CLASS_MESSAGE)
            model = "anomaly"
        settings, features = resolve_settings("saliency" if model is None else model, features)
        check_classes(dataset, settings)
        names = {id(item.image): f"images[{index}]" for index, item in enumerate(dataset.train)}
        if is_one_class(settings):  # the other images need not be decoded
            dataset = replace(keep_normal_class(dataset), test=[])
        dataset, _ = check_images(dataset, runtime)
        result = fit_dataset(dataset, features, settings, seed, runtime, decision)
    sample_warning = result.model.decision.format_sample_warning(decision, result.model.classes)
    outliers = [str(s.path) if s.image is None else names[id(s.image)] for s in result.outliers]
    outlier_warning = format_outlier_warning(outliers, "outlier_fraction")
    for message in filter(
        None, [sample_warning, outlier_warning, format_chance_warning(result.search)]
    ):
        warnings.warn(message, stacklevel=2)
    return result.model


def fit_dataset(
    dataset: Dataset,
    features: FeatureSettings,
    settings: MethodSettings,
    seed: int,
    runtime: Runtime,
    decision: DecisionSettings,
    with_baselines: bool = False,
) -> FitResult:
    """Select a scale and hyperparameters, and train a model.

    Args:
        dataset: after `check_images`. Its test images are not used.
        features: from `resolve_settings`.
        settings: the method's, from `resolve_settings`.
        seed: for the folds and all sampling.
        runtime: the device, cache and ranks.
        decision: the rate to keep, and the classes' prevalence.
        with_baselines: whether to train the method's baselines too.

    Returns:
        The model, with its training cells and cross-validation results.
    """
    with use_training_mode():
        one_class = is_one_class(settings)
        has_test_masks = any(sample.mask is not None for sample in dataset.test)
        dataset = keep_normal_class(dataset) if one_class else dataset
        dataset, labels = _prepare_labels(dataset, seed, runtime)
        decision.validate(dataset.classes, labels, one_class)
        fingerprints = get_fingerprints(dataset.train)

        def cross_validate(scale: FeatureSettings) -> Trial[MethodSettings, object]:
            extractor, method = build_extractor(scale), get_method_type(settings.kind)(runtime)
            extractor.pixel_scale = fit_pixel_scale(fingerprints)
            cells = TrainingFeatures(extractor, dataset, seed, runtime)
            return Trial(method, cells, method.cross_validate(cells, labels, settings))

        select = select_one_class_scale if one_class else select_scale
        sizes = [dataset.roi.compute_crop_size(item.size) for item in fingerprints]
        trial = select(cross_validate, features, sizes, runtime)
        result = _fit_trial(trial, dataset, decision)
        baselines = trial.method.list_baselines(trial, settings) if with_baselines else {}
        baseline_results = {
            name: result
            if other is trial
            else _fit_trial(other, dataset, decision, True, has_test_masks)
            for name, other in baselines.items()
        }
    requested, selected = map(msgspec.structs.asdict, (features, trial.cells.extractor.settings))
    selected_scale = {key: value for key, value in selected.items() if value != requested[key]}
    return replace(result, selected_scale=selected_scale, baselines=baseline_results)


def _prepare_labels(
    dataset: Dataset, seed: int, runtime: Runtime
) -> tuple[Dataset, TrainingLabels]:
    check_masks(dataset.train + dataset.val + dataset.test)
    # Sorting by content makes the model independent of file names and of the input's order.
    train = sorted(
        dataset.train, key=lambda item: (compute_key(seed, item.pixel_digest), item.labels)
    )
    dataset = drop_unusable_validation(replace(dataset, train=train, test=[]), runtime.log)
    samples = dataset.train + dataset.val
    targets, groups = build_targets(samples, len(dataset.classes)), [item.group for item in samples]
    return dataset, TrainingLabels.from_targets(
        targets, groups, seed, len(dataset.val), dataset.background
    )


def _fit_trial(
    trial: Trial[MethodSettings, object],
    dataset: Dataset,
    settings: DecisionSettings,
    is_baseline: bool = False,
    with_masks: bool = True,
) -> FitResult:
    method, cells, search, labels = trial.method, trial.cells, trial.search, trial.search.labels
    head = method.fit(cells, labels, search.hyperparameters).eval().requires_grad_(False)
    prior = settings.compute_log_prior(dataset.classes, labels)
    decision = fit_decision(search.oof_scores, labels, search.needs_offsets, prior)
    decision.fit_thresholds(settings)
    if not is_baseline:
        head.colour_range.copy_(method.fit_colour_range(head, cells, labels))
    postprocessor = (
        fit_mask_postprocessor(trial, head, decision, dataset.classes) if with_masks else None
    )
    signatures = compute_signatures(get_fingerprints(dataset.train))
    detector, is_reference = None, labels.is_training.clone()
    if not is_baseline and labels.background is not None:
        is_reference[search.outlier_rows] = False
        rows = is_reference.nonzero()[:, 0]
        detector = fit_ood_detector(cells, rows, labels.groups, method.runtime)
    model = Classifier(
        cells.extractor, head, decision, dataset.classes, signatures, postprocessor, detector
    )
    model.calibrated_checksums = model.compute_checksums()
    model.to(method.runtime.device).eval().requires_grad_(False)
    return FitResult(model, cells, search, method.objective)


def fit_ood_detector(
    cells: TrainingCells, rows: Tensor, groups: Tensor, runtime: Runtime
) -> OodDetector:
    """Fit the detector of invalid frames to the images in `rows` [n], of N with `groups` [N]."""
    rows, distributed = rows[:MAX_REFERENCES], runtime.distributed  # they are in a random order
    images = cells.read_rows(distributed.shard(rows.tolist()), "Reference images")
    summaries = [ImageSummaries.from_cells(image, cells.levels) for image in images]
    references = ImageSummaries.concatenate(distributed.all_gather(summaries))
    return OodDetector.from_summaries(cells.levels, references, groups[rows])


def check_classes(dataset: Dataset, settings: MethodSettings) -> None:
    """Raise `SalnetError` if the training images lack classes that the method needs."""
    trained_classes = {label for sample in dataset.train for label in sample.labels}
    if is_one_class(settings):
        keep_normal_class(dataset)
    elif has_one_class(dataset):
        raise SalnetError(
            f"Found only the class {dataset.classes[min(trained_classes)]!r} to train on. "
            f"model={settings.kind} needs two or more classes; model=anomaly learns from good "
            "images alone."
        )
    elif missing_classes := set(range(len(dataset.classes))) - trained_classes:
        raise SalnetError(
            f"No training image has the class {dataset.classes[min(missing_classes)]!r}. Rename "
            "or remove it. Only model=anomaly is tested on classes that it has not seen."
        )


def format_outlier_warning(names: list[str], setting: str) -> str | None:
    """Return a warning that lists any excluded outliers, and the `setting` that keeps them."""
    warning = (
        f"Excluded {len(names)} training image(s) that are labelled good but look defective: "
        f"{format_list(sorted(names), 20)}. If they are good, set {setting}=0."
    )
    return warning if names else None


def format_chance_warning(search: SearchResult[object]) -> str | None:
    """Return a warning if the out-of-fold scores rank no better than chance."""
    labels = search.labels
    if search.oof_scores is None or not labels.can_validate:
        return None
    # A class with one part is untrained in the fold that holds it out, so it is ignored.
    targets = labels.targets[labels.is_validated] * labels.is_scored_class
    if not is_at_chance(search.oof_scores, targets):
        return None
    return (
        "The model is no better than chance in cross-validation, so do not rely on it. Check the "
        "labels, add images, or try other features or a finer scale."
    )


@contextmanager
def use_training_mode() -> Iterator[None]:
    """Disable the caller's inference mode, gradients and autocast, in this thread."""
    with (
        wrap_out_of_memory_errors(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextmanager
def open_cache_directory(cache: CacheLocation) -> Iterator[Path]:
    """Yield the directory that the `cache` argument of `fit` means."""
    if cache:
        yield get_cache_directory() if cache is True else Path(cache).expanduser()
    else:
        with TemporaryDirectory() as directory:
            yield Path(directory)
