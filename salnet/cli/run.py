"""One run: check the images, train and test on each split, and write the run directory."""

import itertools
import json
import math
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from typing import Any

import msgspec
import yaml

import salnet
from salnet.cli.cluster import Cluster
from salnet.cli.config import RunSettings, select_one_class_model
from salnet.cli.run_directory import RunDirectory
from salnet.cli.settings_from import exclude_seen_images, format_overrides, read_earlier_run
from salnet.data.dataset import Dataset, Sample, get_fingerprints
from salnet.data.datasets.registry import load_dataset
from salnet.data.scanning import format_excluded_files
from salnet.data.splits import splitting
from salnet.data.splits.normal_only import build_normal_splits, has_one_class
from salnet.data.validation import check_images
from salnet.features.registry import build_extractor
from salnet.methods.ranking import is_at_chance
from salnet.methods.registry import is_one_class, resolve_settings
from salnet.model.classifier import Classifier
from salnet.neighbors.faiss_process import get_faiss_warning
from salnet.report import results, tables
from salnet.report.metrics import compute_calibration_error, to_json_safe
from salnet.report.outcomes import Outcomes
from salnet.report.page import PageInputs, render_page
from salnet.report.predictions import format_prediction_csv
from salnet.report.validation import review_training
from salnet.training import pipeline
from salnet.training.result import FitResult
from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import format_list
from salnet.utils.files import get_cache_directory
from salnet.utils.progress import console, print_lines
from salnet.utils.runtime import Runtime
from salnet.utils.storage import compute_key

_LIBRARIES = "torch torchvision kornia pytorch-lightning timm numba numpy pillow hydra-core"

type Summaries = dict[str, dict[str, Any]]  # the metrics of a model and its baselines, by name
type Texts = dict[str, str]  # by file name


class Run:
    """A run of `settings`, which `overrides` produced. Construction validates its inputs."""

    def __init__(self, settings: RunSettings, overrides: list[str]) -> None:
        self.start_time, distributed = time.perf_counter(), DistributedContext.from_default_group()
        dataset = load_dataset(settings.dataset)
        is_single_class = has_one_class(dataset)
        self.settings = select_one_class_model(settings, overrides) if is_single_class else settings
        if self.settings is not settings:
            console.print(pipeline.ONE_CLASS_MESSAGE)
        self.method, self.features = resolve_settings(self.settings.model, self.settings.features)
        pipeline.check_classes(dataset, self.method)
        cluster = Cluster(settings.trainer)
        self.directory = distributed.compute_on_rank_zero(self._open_directory)
        self.runtime = Runtime(
            cluster.device,
            get_cache_directory(),
            distributed,
            progress=True,
            checkpoint_directory=self.directory.scratch,
            create_trainer=partial(cluster.create_trainer, self.directory.path),
        )
        self.metrics: dict[str, Any] = {"refit": settings.refit}
        with self.runtime.time_stage("checking images"):
            self._split_dataset(dataset)
        self._report_inputs()
        print_lines(cluster.warnings)

    def _open_directory(self) -> RunDirectory:
        settings = self.settings
        key = compute_key(settings.dataset, settings.features, settings.model, settings.seed)
        name = f"runs/{settings.dataset.name}-{settings.features['kind']}-{key[:4]}"
        paths = (Path(f"{name}-{index}" if index > 1 else name) for index in itertools.count(1))
        path = settings.output or next(p for p in paths if not (p / "metrics.json").exists())
        return RunDirectory(Path(path).expanduser(), settings.overwrite, key)

    def _split_dataset(self, dataset: Dataset) -> None:
        settings, run = self.settings.dataset, self.settings.settings_from
        remedy = ", or pass dataset.skip_unreadable=true"
        dataset, skipped = check_images(dataset, self.runtime, settings.skip_unreadable, remedy)
        earlier = read_earlier_run(run) if run else None
        seed = earlier.split_seed if earlier else self.settings.seed
        self.inherited_overrides = earlier.overrides if earlier else []
        self.metrics |= {"skipped": skipped, "split_seed": seed}
        one_class = is_one_class(self.method)
        split = build_normal_splits if one_class else splitting.build_splits
        self.splits = split(dataset, settings, seed)
        if run:  # overrides without a scale, from salnet 0.3, were selected at the coarsest
            size = get_fingerprints(dataset.train)[0].size
            self.features = build_extractor(self.features).list_scales(size)[0]
            self.splits = self.splits if one_class else exclude_seen_images(self.splits, run)
        samples, first = dataset.train + dataset.val + dataset.test, self.splits[0]
        self.all_images = replace(dataset, train=samples, val=[], test=[])
        if first.background is not None:  # it may have been the only class before the test images
            self.all_images = self.all_images.with_background(first.classes[first.background], "")

    def _report_inputs(self) -> None:
        dataset, split, runtime = self.all_images, self.splits[0], self.runtime
        counts = Counter(label for sample in dataset.train for label in sample.labels)
        classes = [f"{name} ({counts[label]})" for label, name in enumerate(dataset.classes)]
        console.print(f"{len(classes)} class{'es' * (len(classes) > 1)}: {', '.join(classes)}")
        if split.classes != dataset.classes:
            console.print("Learning from {} alone. All else counts as {}.".format(*split.classes))
        if split.background is None and self.settings.dataset.name in ("folder", "table"):
            console.print("No normal class. To flag defects, name one: dataset.background=CLASS.")
        subsets = {"training": split.train, "validation": split.val, "test": split.test}
        sizes = ", ".join(f"{len(samples)} {name}" for name, samples in subsets.items() if samples)
        ranks = f"{runtime.distributed.world_size} x " * (runtime.distributed.world_size > 1)
        console.print(f"Images: {sizes}. Device: {ranks}{runtime.device}.")
        self.metrics |= tables.summarize_inputs(dataset)
        if dataset.infers_parts:
            part_count = self.metrics["part_count"]
            console.print(f"Found {part_count} parts in {len(dataset.train)} images.")
        print_lines(format_excluded_files(dataset.excluded_files))
        print_lines(f"Skipped {error}" for error in self.metrics["skipped"])
        conflicts = [str(s.path) for s in splitting.find_conflicting_duplicates(dataset.train)]
        if conflicts:
            console.print(f"Warning: copies under different labels: {format_list(conflicts, 6)}")
        if leaks := [str(sample.path) for sample in splitting.find_leaked_samples(split)]:
            console.print(
                f"Warning: {len(leaks)} test or validation image(s) are copies of training images, "
                f"or show their parts, which flatters the results: {format_list(leaks, 5)}"
            )
        self.metrics |= {"copies_of_training_images": leaks, "conflicting_labels": conflicts}

    def execute(self) -> None:
        """Train, test and save, printing the results."""
        settings, is_rank_zero = self.settings, self.runtime.distributed.rank == 0
        with self.directory.lock() if is_rank_zero else nullcontext():
            result, outcomes, summaries = self._evaluate_splits()
            chance_warning = _check_chance(result, outcomes)
            self.metrics["at_chance"] = chance_warning is not None
            self.metrics["seconds"] = self.runtime.stage_seconds
            texts, model = self._report_results(result, outcomes, summaries), result.model
            final = result
            if settings.refit:
                console.print("Training the final model on all the images")
                final = self._fit(self.all_images, with_baselines=False)
                _record_saved_thresholds(self.metrics, model := final.model)
            outliers = self.metrics["excluded_outliers"] = [str(s.path) for s in final.outliers]
            if warning := pipeline.format_outlier_warning(outliers, "model.outlier_fraction"):
                console.print(f"Warning: {warning}")
            if warning := model.decision.format_sample_warning(settings.decision, model.classes):
                console.print(f"Warning: {warning}")
            seconds = time.perf_counter() - self.start_time
            self.metrics["seconds"] = {**self.runtime.stage_seconds, "total": seconds}
            texts["metrics.json"] = json.dumps(to_json_safe(self.metrics), indent=2)
            if is_rank_zero:
                self.directory.save(model, texts)
        status = chance_warning or f"Done in {seconds:.0f} s."
        console.print(f"{status} Open {self.directory.path / 'report.html'}")

    def _fit(self, dataset: Dataset, with_baselines: bool = True) -> FitResult:
        seed, decision = self.settings.seed, self.settings.decision
        return pipeline.fit_dataset(
            dataset, self.features, self.method, seed, self.runtime, decision, with_baselines
        )

    def _evaluate_splits(self) -> tuple[FitResult, Outcomes, Summaries]:
        """Return the first split's model and test outcomes, and metrics over all splits."""
        name, split_results, errors = self.method.kind, defaultdict(list), []
        for index, split in enumerate(self.splits):
            if len(self.splits) > 1:
                console.print(f"Split {index + 1} of {len(self.splits)}")
            result = self._fit(split)
            with self.runtime.time_stage("testing"):
                tested = _test_models({name: result, **result.baselines}, split.test, self.runtime)
            for model_name, split_result in tested.items():
                split_results[model_name].append(split_result)
            scored, targets = tested[name].scored, tested[name].targets
            if (probabilities := result.model.probabilities(scored.scores)) is not None:
                errors.append(compute_calibration_error(scored.scores, probabilities, targets))
            if index == 0:
                first_result = result
                outcomes = Outcomes(result.model, split.test, scored.scores, scored.ood_scores)
            del result  # frees the model before the next is trained
        classes = self.splits[0].classes
        summaries = {k: results.summarize_splits(v, classes) for k, v in split_results.items()}
        is_defined = errors and not math.isnan(summaries[name]["map"])
        self.metrics["calibration_error"] = mean(errors) if is_defined else None
        return first_result, outcomes, summaries

    def _report_results(self, result: FitResult, outcomes: Outcomes, summaries: Summaries) -> Texts:
        """Print and record the metrics, and return the other files' contents."""
        model, dataset = result.model, self.settings.dataset
        baselines = {name: summaries[name] for name in result.baselines}
        self.metrics = summaries[self.method.kind] | baselines | outcomes.summarize() | self.metrics
        metrics, (texts, review) = self.metrics, review_training(result)
        metrics |= {"settings": result.search.summary, "objective": result.objective}
        metrics["overrides"] = format_overrides(result, self.inherited_overrides)
        if note := model.decision.format_sample_warning(self.settings.decision, model.classes):
            metrics["decision"]["note"] = note
        metrics["warnings"] = tables.list_warnings(model, metrics)
        build_table = partial(tables.build_result_rows, summaries, model.head.part_name)
        tables.print_results(metrics, build_table(True), summaries, "the test images")
        print_lines([get_faiss_warning(model.device)])
        inputs = PageInputs(
            self.directory.path,
            dataset.root or dataset.name,
            self.all_images,
            partial(result.cells.get_cells, description="Report"),
            review,
            build_table(not model.decision.has_alarm),  # accuracy ignores the threshold
        )
        with self.runtime.time_stage("report"):
            page = render_page(outcomes, metrics, inputs, self.runtime.distributed)
        versions = {"salnet": salnet.__version__} | {n: version(n) for n in _LIBRARIES.split()}
        config = msgspec.to_builtins(self.settings)
        config |= {"output": str(self.directory.path), "versions": versions}
        return texts | {
            "predictions.csv": format_prediction_csv(outcomes.build_rows()),
            "config.yaml": yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
            "report.html": page,
        }


def _test_models(
    fits: dict[str, FitResult], samples: list[Sample], runtime: Runtime
) -> dict[str, results.SplitResult]:
    """Models that read the same cells share one pass over them."""
    shard, tested = runtime.distributed.shard(samples), {}
    has_masks = any(sample.mask is not None for sample in samples)
    for cells in dict.fromkeys(fit.cells for fit in fits.values()):
        models = list(dict.fromkeys(fit.model for fit in fits.values() if fit.cells is cells))
        batches = results.score_samples(models, shard, cells.get_cells(shard, "Testing"), has_masks)
        for model, model_batches in zip(models, batches, strict=True):
            scored = results.ScoredImages.concatenate(runtime.distributed.all_gather(model_batches))
            tested[model] = results.SplitResult.from_scores(model, scored, samples)
    return {name: tested[fit.model] for name, fit in fits.items()}


def _check_chance(result: FitResult, outcomes: Outcomes) -> str | None:
    """Return a warning if cross-validation, or failing that the test scores, are at chance."""
    search = result.search
    if search.oof_scores is not None and search.labels.can_validate:
        return pipeline.format_chance_warning(search)
    if is_at_chance(outcomes.scores, outcomes.targets):
        return "The model is no better than chance on the test images, so do not rely on it."
    return None


def _record_saved_thresholds(metrics: dict[str, Any], model: Classifier) -> None:
    if summary := metrics.get("decision"):
        entries = [(summary, model.decision.threshold)]
        for name, entry in summary.get("per_class", {}).items():
            entries.append((entry, model.decision.thresholds[model.classes.index(name)]))
        for entry, threshold in entries:
            entry |= {"tested_threshold": entry["threshold"], "threshold": float(threshold)}
        console.print(f"The saved model's threshold is {summary['threshold']:.3f}.")
