"""Training the saliency SVM, and its linear baseline."""

import copy
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from itertools import batched, count
from pathlib import Path
from typing import ClassVar, override

import msgspec
import torch
from torch import Tensor

from salnet.features.base import FeatureSettings
from salnet.features.cells import collate_cells
from salnet.features.registry import parse_feature_settings
from salnet.methods.base import Head, Method, MethodSettings, SearchResult, TrainingCells, Trial
from salnet.methods.explanation import compute_colour_range
from salnet.methods.labels import TrainingLabels
from salnet.methods.ranking import PeakStatistics
from salnet.methods.standardization import fit_standardizers
from salnet.methods.svm.folds import OneVsRest
from salnet.methods.svm.head import SaliencyHead
from salnet.methods.svm.level import TrainingLevel
from salnet.methods.svm.novelty import NoveltyTerm, fit_novelty
from salnet.methods.svm.objective import Hyperparameters, Solution
from salnet.methods.svm.refinement import refine_detectors
from salnet.methods.svm.search import LevelResult, LevelSearch, select_level_weights
from salnet.methods.svm.search_space import SearchSpace
from salnet.methods.svm.settings import SaliencySettings, SVMSettings
from salnet.methods.svm.store import CellStore, MemoryBudget
from salnet.utils.imports import isolate_imports
from salnet.utils.runtime import Runtime
from salnet.utils.settings import Config, parse_settings
from salnet.utils.storage import Tensors, compute_code_key, compute_key, load_or_compute

_WEIGHT_COPIES = 6  # that training holds at once, for which the cells must leave memory


@dataclass(frozen=True)
class SaliencyHyperparameters:
    """Everything that the search selects."""

    settings: SaliencySettings
    levels: list[Hyperparameters]
    level_weights: list[float]
    novelty: NoveltyTerm | None = None


type SaliencyTrial = Trial[SaliencySettings, SaliencyHyperparameters]


class SaliencyMethod(Method[SaliencySettings, SaliencyHyperparameters]):
    """The latent SVM of Sharma, Jurie and Schmid, in its `multiple_instance` form or not."""

    settings_type: ClassVar[type[SaliencySettings]] = SaliencySettings
    head_type = SaliencyHead

    def __init__(self, runtime: Runtime, multiple_instance: bool = False) -> None:
        super().__init__(runtime)
        self._multiple_instance = multiple_instance
        self._levels: list[TrainingLevel] = []
        self._checkpoint_directory: Path | None = None

    @classmethod
    @override
    def parse_settings(
        cls, model: Config, features: Config
    ) -> tuple[MethodSettings, FeatureSettings]:
        settings = parse_settings(model, cls.settings_type, "model")
        return settings, parse_feature_settings(settings.adapt_features(features))

    @override
    def cross_validate(
        self, cells: TrainingCells, labels: TrainingLabels, settings: SaliencySettings
    ) -> SearchResult[SaliencyHyperparameters]:
        levels = self._load_levels(cells, labels, settings)
        total = sum(len(level.space.lam) + 3 for level in levels if level.space.lam != [math.inf])
        progress = self.runtime.track(count(), "Choosing settings", total)
        with self.runtime.time_stage("search"), closing(progress):
            pairs = [self._search_level(index, progress.__next__) for index in range(len(levels))]
            self._linear_results, results = map(list, zip(*pairs, strict=True))
            weights, oof_scores = self._combine_levels(cells, results)
        novelty, term = next((level.novelty for level in levels if level.novelty), None), None
        if novelty and settings.rarity and labels.background is not None:
            term, oof_scores = novelty.fit_term(oof_scores, labels)
        peaks, summary = None, dict[str, Config]()
        for index, (linear, result) in enumerate(pairs):
            peaks = result.peaks if levels[index].is_peaked(result.params.lam) else peaks
            values = {"weight": weights[index], "baseline_C": linear.params.C}
            summary[cells.levels[index].name] = result.params._asdict() | values
        selected = {
            key: {name: row.get(key, row["weight"]) for name, row in summary.items()}
            for key in settings.searched_keys
        }
        params = [result.params for result in results]
        best = SaliencyHyperparameters(settings, params, weights, term)
        needs_offsets = settings.balance and settings.bias
        return SearchResult(best, labels, oof_scores, needs_offsets, peaks, summary, selected)

    @override
    def fit(
        self, cells: TrainingCells, labels: TrainingLabels, hyperparameters: SaliencyHyperparameters
    ) -> SaliencyHead:
        levels = self._load_levels(cells, labels, hyperparameters.settings)
        head = SaliencyHead(cells.levels, labels.targets.shape[1])
        with self.runtime.time_stage("training"):
            solutions = self._solve_levels(hyperparameters)
        for index, level in enumerate(levels):
            # Shared weights are summed over G cells, and so are tiny. Moving that factor to the
            # cells' scale lets ordinary learning rates fine-tune them.
            factor = level.store.cell_count if level.store.shared else 1
            _, columns = level.detectors.unique(return_inverse=True)
            params, solution = hyperparameters.levels[index], solutions[cells.levels[index].name]
            if params.refine:
                with self.runtime.time_stage("training"):
                    hidden, solution = refine_detectors(level, solution, labels.is_training)
                head.hidden_layers[str(index)] = hidden
            solution = solution.select(columns)
            svm = level.build_svm(solution._replace(weight=solution.weight * factor), params.lam)
            weight = hyperparameters.level_weights[index]
            standardizer = head.add_level(svm, weight, level.signs, level.store.feature_count)
            standardizer.centre.copy_(self._standardizers[index].centre)
            standardizer.scale.copy_(self._standardizers[index].scale / factor)
        head.novelty = copy.deepcopy(hyperparameters.novelty)
        return head.to(self.runtime.device)

    @override
    def fit_colour_range(self, head: Head, cells: TrainingCells, labels: TrainingLabels) -> Tensor:
        assert isinstance(head, SaliencyHead)
        targets, distributed = labels.targets, self.runtime.distributed
        per_class = max(4, min(50, 500 // targets.shape[1]))
        membership = torch.cat([targets > 0, (targets < 0).all(1, keepdim=True)], 1)
        rows = (membership & (membership.cumsum(0) <= per_class)).any(1).nonzero()[:, 0]
        images = cells.read_rows(distributed.shard(rows.tolist()), "Colour scale")
        # Per-cell weights are larger than an image's cells, so they are read once for a batch.
        batch_size = 16 if cells.fixed_grid and not head.svms[-1].shared_weights else 1
        peaks = []
        for batch in batched(images, batch_size):
            maps = head.explain(collate_cells(batch, self.runtime.device), []).compute_class_maps()
            minimum, maximum = maps.flatten(2).aminmax(dim=2)
            peaks.append(minimum.where((head.signs < 0).any(1), maximum))
        return compute_colour_range(distributed.all_gather_rows(peaks), targets[rows])

    @override
    def list_baselines(
        self, trial: SaliencyTrial, settings: SaliencySettings
    ) -> dict[str, SaliencyTrial]:
        labels, baselines = trial.search.labels, {"baseline": trial}
        if "baseline" in settings.compare:
            baselines.clear()
        elif settings.kind != "svm":
            weights, oof_scores = self._combine_levels(trial.cells, self._linear_results)
            params = [result.params for result in self._linear_results]
            linear = SaliencyHyperparameters(settings, params, weights)
            search = SearchResult(linear, labels, oof_scores, trial.search.needs_offsets)
            baselines["baseline"] = Trial(self, trial.cells, search)
        config = msgspec.to_builtins(settings) | {"kind": "svm", "lam": None, "gamma": None}
        for name, changes in settings.compare.items():
            other = parse_settings(
                config | changes.model, SVMSettings, f"model.compare.{name}.model"
            )
            method, cells = (
                UniformSVMMethod(self.runtime),
                trial.cells.build_variant(changes.features),
            )
            baselines[name] = Trial(method, cells, method.cross_validate(cells, labels, other))
        return baselines

    def _load_levels(
        self, cells: TrainingCells, labels: TrainingLabels, settings: SaliencySettings
    ) -> list[TrainingLevel]:
        if self._levels:
            return self._levels
        runtime, (image_count, class_count) = self.runtime, labels.targets.shape
        budget, levels, scaled = MemoryBudget(runtime.device, runtime.cache_directory), [], []
        for index, level in enumerate(cells.levels):
            space = SearchSpace.from_settings(settings, level, cells.levels, cells.fixed_grid)
            shape = image_count, level.grid.cell_count, level.features
            weight_count = class_count * level.features * (1 if space.shared else shape[1])
            budget.free_bytes -= _WEIGHT_COPIES * 4 * weight_count
            store = CellStore(shape, space.shared, budget, runtime.distributed)
            mask = cells.get_excluded_cells(index) if level.movable else None
            mask = None if mask is None else mask.to(runtime.device)
            levels.append(
                TrainingLevel(store, labels, space, settings, mask, self._multiple_instance)
            )
            scaled += [level.name] if level.standardize or space.shared else []
        movable = [index for index, level in enumerate(levels) if level.space.is_movable]
        if movable and (labels.is_normal & labels.is_training).sum() > 1:
            novelty = fit_novelty(cells, labels, cells.levels[movable[-1]], runtime)
            levels[movable[-1]] = replace(levels[movable[-1]], novelty=novelty)
        with runtime.time_stage("training features"):
            training_rows = range(int(labels.is_training.sum()))
            self._standardizers = fit_standardizers(cells, training_rows, scaled, runtime)
            rows = runtime.distributed.shard(range(image_count))
            for row, image in zip(rows, cells.read_rows(rows, "Training images"), strict=True):
                for index, level_cells in enumerate(image.values()):
                    features = self._standardizers[index](level_cells.features.cpu())
                    levels[index].store.extend(features)
                    levels[index].shapes[row] = level_cells.grids[0].shape
        if runtime.checkpoint_directory:
            # The moments identify the images, and `excluded` the masks.
            data = [(level.store.moments, level.excluded) for level in levels]
            key = compute_key(
                compute_code_key("methods"), cells.key, settings, astuple(labels), data
            )
            self._checkpoint_directory = runtime.checkpoint_directory / key
        self._levels = levels
        self._full_fits = {  # kept, so that the baseline reuses their linear SVMs
            cells.levels[index].name: OneVsRest(level, level.detectors.unique(), use_folds=False)
            for index, level in enumerate(levels)
        }
        return levels

    def _search_level(self, index: int, on_candidate: Callable[[], object]) -> list[LevelResult]:
        """Return `LevelSearch.run`, from a checkpoint if there is one."""

        def run_search() -> Tensors:
            results = LevelSearch(self._levels[index], on_candidate).run()
            encoded = msgspec.msgpack.encode([(result.params, result.peaks) for result in results])
            scores = torch.stack([result.scores for result in results])
            return {"selected": torch.tensor(list(encoded), dtype=torch.uint8), "scores": scores}

        path = self._checkpoint_directory and self._checkpoint_directory / f"search {index}"
        tensors = load_or_compute(path, run_search, self.runtime.distributed)
        encoded = tensors["selected"].numpy().tobytes()
        pairs = msgspec.msgpack.decode(encoded, type=list[tuple[Hyperparameters, PeakStatistics]])
        return [LevelResult(*pair, tensors["scores"][row]) for row, pair in enumerate(pairs)]

    def _combine_levels(
        self, cells: TrainingCells, results: list[LevelResult]
    ) -> tuple[list[float], Tensor]:
        """Return the levels' weights, and the weighted out-of-fold scores [n, K]."""
        last, scores = self._levels[-1], torch.stack([result.scores for result in results], 2)
        if (requested := last.settings.level_weights) is not None:
            weights = torch.tensor([requested.get(level.name, 0.0) for level in cells.levels])
        else:
            labels, is_peaked = last.labels, last.is_peaked(results[-1].params.lam)
            has_defect_map = is_peaked and labels.background is not None
            weights = select_level_weights(cells.levels, scores, labels, has_defect_map)
        return weights.tolist(), scores @ weights

    def _solve_levels(self, hyperparameters: SaliencyHyperparameters) -> dict[str, Solution]:
        """Return each level's solution on all the training images, with a column a detector."""
        solutions, svms, problems, self.objective = {}, {}, {}, {}
        for name, params in zip(self._full_fits, hyperparameters.levels, strict=True):
            if math.isinf(params.lam):
                solutions[name] = self._full_fits[name].solve(params)
            else:
                problem, svms[name] = self._full_fits[name].prepare_rounds(params)
                problems[name] = problem, params
        if problems:
            with isolate_imports():  # loading a model must not import Lightning
                from salnet.methods.svm.lightning import BlockCoordinateDescent
                from salnet.methods.svm.trainer import run_rounds
            module = BlockCoordinateDescent(svms, solver=hyperparameters.settings.solver)
            module.problems = problems
            run_rounds(module, self.runtime, self._checkpoint_directory)
            module.problems, self.objective = {}, module.objective  # the trainer outlives this call
        for name, svm in svms.items():
            ends = Solution.from_head(svm, torch.device("cpu"))
            solutions[name] = self._full_fits[name].average_starts(ends)
        return solutions


class UniformSVMMethod(SaliencyMethod):
    """The linear SVM: the same objective, with all saliency fixed at 1."""

    settings_type = SVMSettings
