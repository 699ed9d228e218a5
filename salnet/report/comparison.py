"""`salnet evaluate --compare`: the verdicts that differ between two models, and a paired test."""

from collections import Counter

from scipy.stats import binomtest

from salnet.report.metrics import Metrics
from salnet.report.outcomes import Outcomes

_SIGNIFICANCE_LEVEL = 0.05
_MAX_LISTED_CHANGES = 20


def get_result(outcomes: Outcomes, row: int) -> str:
    """Return the verdict of image `row` or, without a normal class, its detected classes."""
    if outcomes.model.background is None:
        return ";".join(sorted(outcomes.get_detected_names(row))) or "no class"
    return outcomes.get_verdict(row)


def compare_outcomes(new: Outcomes, old: Outcomes) -> Metrics:
    """Return the `comparison` entry of the metrics, for two models' outcomes on the same images.

    A part is better or worse if `new` has fewer or more errors on its images. The test is the exact
    sign test over parts, which is McNemar's if each has one image.
    """
    changes, gains = [], Counter[tuple[str, str]]()
    first_paths = {sample.group: str(sample.path) for sample in reversed(new.samples)}
    for row, sample in enumerate(new.samples):
        before, after, labels = get_result(old, row), get_result(new, row), {*new.label_names[row]}
        if before == after:
            continue
        part = sample.source_group or first_paths[sample.group]
        change = {"part": part, "path": str(sample.path), "label": ";".join(sorted(labels))}
        changes.append(change | {"old": before, "new": after})
        is_normal = labels == {new.model.background}
        gain = _is_correct(new, row, labels, is_normal) - _is_correct(old, row, labels, is_normal)
        for subset in ("all", "normal" if is_normal else "defective"):
            gains[subset, sample.group] += gain
    tests = {}
    for subset in ["all"] if new.model.background is None else ["all", "defective", "normal"]:
        values = [gain for (name, _), gain in gains.items() if name == subset]
        better, worse = sum(gain > 0 for gain in values), sum(gain < 0 for gain in values)
        p_value = float(binomtest(better, better + worse).pvalue) if better + worse else 1.0
        tests[subset] = {"changed": len(values), "better": better, "worse": worse, "p": p_value}
    return {"parts": len(first_paths), "tests": tests, "changes": changes}


def format_comparison(comparison: Metrics) -> list[str]:
    """Return a sentence for each test in `comparison`."""
    lines = [f"{comparison['tests']['all']['changed']} of {comparison['parts']} parts changed."]
    for subset, test in comparison["tests"].items():
        better, worse, p_value = test["better"], test["worse"], test["p"]
        conclusion = "the new model is " + ("better" if better > worse else "worse")
        if test["changed"]:
            lines.append(
                f"{subset.capitalize()} parts: {better} better and {worse} worse (p = {p_value:.2g}"
                f"), so {conclusion if p_value < _SIGNIFICANCE_LEVEL else 'this may be chance'}."
            )
    return lines


def format_changes(comparison: Metrics) -> list[str]:
    """Return a line for each of the first changed images in `comparison`, by part."""
    changes = sorted(comparison["changes"], key=lambda change: change["part"])
    lines = [
        "  {path} ({label}): {old} -> {new}".format(**change)
        + f", in part {change['part']}" * (change["part"] != change["path"])
        for change in changes[:_MAX_LISTED_CHANGES]
    ]
    remainder = len(changes) - len(lines)
    return lines + [f"  and {remainder} more images, which --csv and --json list"] * bool(remainder)


def _is_correct(outcomes: Outcomes, row: int, labels: set[str], is_normal: bool) -> bool:
    if outcomes.model.background is not None:
        return (outcomes.get_verdict(row) == "pass") == is_normal
    detected = set(outcomes.get_detected_names(row))
    return detected == labels if outcomes.model.decision.multilabel else detected <= labels
