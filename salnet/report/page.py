"""The HTML report: one self-contained page, whose size is bounded by counts of pictures."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch

from salnet.data.dataset import Dataset, Sample
from salnet.data.labels.corrections import escape_surrogates
from salnet.features.cells import Levels, collate_cells
from salnet.methods.explanation import Explanation
from salnet.methods.rendering import apply_colormap, to_data_url
from salnet.model.classifier import Classifier
from salnet.report import nbnn
from salnet.report.cards import Card, View, render_views
from salnet.report.comparison import format_comparison
from salnet.report.decisions import compute_curve
from salnet.report.metrics import Metrics, compute_rate_interval, to_json_safe
from salnet.report.outcomes import Outcomes
from salnet.report.tables import METRIC_TITLES, build_confusion_rows
from salnet.utils.devices import parallel_map
from salnet.utils.distributed import DistributedContext

_MAX_ERROR_CARDS, _MAX_REVIEW_CARDS, _MAX_GALLERY_CARDS, _MAX_SLIDER_STOPS = 48, 12, 1000, 50_000
_MAX_NAMED_CARDS = 3000  # in each list, without pictures
_MAX_EXAMPLE_PARTS, _MAX_PART_IMAGES = 8, 4
_MIN_GENERIC_RANGE = 0.05  # of a generic map that is not flat

type Key = tuple[str, str]  # a section of the page, and a list of cards in it


class PageInputs(NamedTuple):
    """What a page shows beside the test results.

    Attributes:
        model_path: the run directory or model file, for the title and commands.
        data_name: the data set's path or name.
        dataset: all of the images, whose labels the page can correct.
        get_cells: yields the cells of some of them.
        review: training images to inspect, by list. None if there was no training.
        table: the figures by level and model, headings first.
    """

    model_path: Path
    data_name: str
    dataset: Dataset
    get_cells: Callable[[Sequence[Sample]], Iterator[Levels]]
    review: dict[str, list[Card]] | None = None
    table: Sequence[Sequence[str]] = ()


def render_page(
    outcomes: Outcomes, metrics: Metrics, inputs: PageInputs, ranks: DistributedContext
) -> str:
    """Render the test `outcomes` and their `metrics`. The `ranks` share the pictures."""
    model, samples, errors = outcomes.model, outcomes.samples, outcomes.find_errors()
    lists = {("errors", kind): _build_cards(outcomes, rows) for kind, rows in errors.items()}
    lists["changes", ""] = _build_change_cards(outcomes, metrics)
    error_count = _MAX_ERROR_CARDS // max(1, sum(map(bool, lists.values())))
    lists |= {("review", name): cards for name, cards in (inputs.review or {}).items()}
    lists |= _select_galleries(outcomes) | _select_joined_parts(inputs.dataset)
    limits = {"errors": error_count, "changes": error_count, "review": _MAX_REVIEW_CARDS}
    pictured = {key: cards[: limits.get(key[0])] for key, cards in lists.items()}
    shard = ranks.shard([card for cards in pictured.values() for card in cards])
    views = iter(ranks.all_gather(_render_cards(model, shard, inputs)))

    def explain(batch: Sequence[Sample]) -> Explanation:
        return model.explain_cells(collate_cells(list(inputs.get_cells(batch)), model.device))

    wrong_rows, has_generic_maps = set(errors["Wrong class"]), model.head.has_generic_maps
    is_wrong = [row in wrong_rows for row in range(len(samples))]
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"shell_quote": shlex.quote, "escape_surrogates": escape_surrogates}
    return templates.get_template("page.html.jinja").render(
        model=model,
        outcomes=outcomes,
        metrics=to_json_safe(metrics),
        inputs=inputs,
        date=datetime.now().astimezone(),
        metric_titles=METRIC_TITLES,
        error_counts={kind: len(rows) for kind, rows in errors.items()},
        error_interval=compute_rate_interval(is_wrong, [sample.group for sample in samples]),
        curves=_compute_curves(outcomes),
        confusion=build_confusion_rows(metrics["confusion"]),
        comparison=format_comparison(metrics["comparison"]) if "comparison" in metrics else [],
        lists=lists,
        views={key: list(islice(views, len(cards))) for key, cards in pictured.items()},
        max_named_cards=_MAX_NAMED_CARDS,
        label_choices=_list_label_choices(model, inputs.dataset),
        generic_maps=_render_generic_maps(explain(samples[:1])) if has_generic_maps else {},
        method=model.head.kind == "nbnn" and nbnn.build_section(model, samples, explain, metrics),
        color_bar=to_data_url(apply_colormap(torch.linspace(0, 1, 64)[None]), "PNG"),
        read_asset=lambda name: loader.get_source(templates, name)[0],
    )


def _build_cards(outcomes: Outcomes, rows: list[int]) -> list[Card]:
    return [Card.from_outcome(outcomes, row) for row in rows[: _MAX_ERROR_CARDS + _MAX_NAMED_CARDS]]


def _build_change_cards(outcomes: Outcomes, metrics: Metrics) -> list[Card]:
    rows = {str(sample.path): row for row, sample in enumerate(outcomes.samples)}
    return [
        Card.from_outcome(outcomes, rows[change["path"]], f"old model: {change['old']}")
        for change in metrics.get("comparison", {}).get("changes", [])[:_MAX_NAMED_CARDS]
    ]


def _select_galleries(outcomes: Outcomes) -> dict[Key, list[Card]]:
    """Return each class's best and worst examples. An image that passes gets no map."""
    model, galleries = outcomes.model, dict[Key, list[Card]]()
    count = min(6, _MAX_GALLERY_CARDS // len(model.classes))
    max_side = 400 if len(model.classes) <= 10 else 176
    for label, name in enumerate(model.classes):
        ranking = outcomes.scores[:, label].argsort(descending=True, stable=True)
        order = ranking[outcomes.targets[ranking, label] > 0].tolist()
        best = order[: (min(count, len(order)) + 1) // 2]
        for section, rows in ("best", best), ("worst", order[len(best) :][::-1][: count // 2]):
            galleries[section, name] = cards = []
            for row in rows:
                card = Card.from_outcome(outcomes, row, f"score {outcomes.scores[row, label]:.2f}")
                maps = [name] if card.detected and name != model.background else card.detected[:1]
                cards.append(card._replace(map_classes=maps, max_side=max_side))
    return galleries


def _select_joined_parts(dataset: Dataset) -> dict[Key, list[Card]]:
    """Return the largest of the parts that were found by their pixels."""
    parts: dict[str, dict[object, Sample]] = defaultdict(dict)
    for index, sample in enumerate(dataset.samples):
        parts[sample.group].setdefault(sample.source_group or index, sample)
    joined = [list(part.values()) for part in parts.values() if len(part) > 1]
    return {
        ("parts", str(rank)): [
            Card(sample, sample.get_label_names(dataset.classes), max_side=256)
            for sample in part[:_MAX_PART_IMAGES]
        ]
        for rank, part in enumerate(sorted(joined, key=len, reverse=True)[:_MAX_EXAMPLE_PARTS], 1)
    }


def _render_cards(model: Classifier, cards: Sequence[Card], inputs: PageInputs) -> list[list[View]]:
    images = inputs.get_cells([card.sample for card in cards if card.map_classes])
    explanations = (model.explain_cells(collate_cells([cells], model.device)) for cells in images)
    pairs = ((card, next(explanations) if card.map_classes else None) for card in cards)
    return list(parallel_map(lambda pair: render_views(*pair, model.extractor.pixel_scale), pairs))


def _compute_curves(outcomes: Outcomes) -> list[Metrics]:
    """Return a curve for each threshold that the model has."""
    decision = outcomes.model.decision
    tasks = decision.list_tasks(outcomes.scores, outcomes.targets) if decision.has_alarm else []
    tasks = [task for task in tasks[int(decision.multilabel) :] if task.targets.any()]
    return [compute_curve(t, outcomes.is_invalid, _MAX_SLIDER_STOPS // len(tasks)) for t in tasks]


def _list_label_choices(model: Classifier, dataset: Dataset) -> list[str]:
    """Return the classes that a correction can name. "anomaly" is only for data with no kinds."""
    names = {name for sample in dataset.samples for name in sample.get_label_names(dataset.classes)}
    names |= set(model.classes[:1] if model.head.is_one_class else model.classes)
    choices = sorted(names) if len(names) > 1 else model.classes
    return sorted(choices, key=lambda name: name != model.background)


def _render_generic_maps(explanation: Explanation) -> dict[str, str]:
    maps = {name: explanation.heatmap(0, name, "generic", (64, 64)) for name in explanation.classes}
    return {
        name: to_data_url(apply_colormap(values - 0.5))
        for name, values in maps.items()
        if values.max() - values.min() > _MIN_GENERIC_RANGE
    }
