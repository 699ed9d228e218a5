"""Parsers of label cells: class names, numbers and indicator (yes/no) columns."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

from salnet.data.labels.image_paths import fold_case
from salnet.data.labels.names import split_words
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError
from salnet.utils.progress import console

type Labels = tuple[str, ...] | None  # (): the image has no object. None: it is unlabelled

_BOOLEANS = dict.fromkeys(["1", "true", "t", "yes", "y", "x", "✓", "✔"], True)
_BOOLEANS |= dict.fromkeys(["0", "false", "f", "no", "n"], False)
_NORMAL = "good|ok|okay|pass(ed|es)?|normal|accept(ed|able)?|approved|healthy|conforming|intact"
_DEFECTIVE = (
    "defect(s|ive)?|bad|ng|nok|fail(ed|s|ure)?|faulty?|reject(ed)?|scrap|anomal(y|ous)|abnormal|"
    "damaged?|broken|findings?|(crack|scratch|dent)(e?s|ed)?"
)
_FILLER = "(is|was|has|qc|qa|quality|part|test|inspection|check|result|status|flag|present)*"
_VERDICT = re.compile(
    f"{_FILLER}(?P<negation>not?|non|un|without)?((?P<normal>{_NORMAL})|{_DEFECTIVE})"
    f"(?P<free>free)?{_FILLER}"
)


def normalize_integer(cell: str) -> str:
    """Convert a `cell` such as "12.0", as data frames write nullable integers, to "12"."""
    return match[1] if (match := re.fullmatch(r"(-?\d+)(?:\.0+)?(?:[eE]\+?0+)?", cell)) else cell


def _parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(normalize_integer(fold_case(cell)))


def is_indicator(cells: Iterable[str]) -> bool:
    """Return whether most non-blank `cells` are boolean. The others are then reported as errors."""
    counts = Counter(filter(None, cells))
    boolean_count = sum(counts[cell] for cell in counts if _parse_boolean(cell) is not None)
    return 2 * boolean_count > counts.total()


class LabelParser:
    """Parses the columns `names`, which hold `cells`, as indicators unless `has_class_names`."""

    def __init__(
        self, names: list[str], cells: set[str], settings: DatasetSettings, has_class_names: bool
    ) -> None:
        self._names, self._settings = names, settings
        self.parse = cache(self._parse)
        booleans = {_parse_boolean(cell) for cell in cells if cell}
        is_numeric = settings.label_threshold is not None
        # dataset.columns.label=passed is an indicator too, unless dataset.background is yes or no.
        if _match_verdict(names[0]) and None not in booleans and not is_numeric:
            has_class_names &= _parse_boolean(str(settings.background)) is not None
        self._parse_cells = self._parse_names if has_class_names else self._parse_indicators
        if has_class_names:
            _check_names(cells, settings.label_separator)
            return
        self._normal_name = _find_normal_column(names, settings)
        # Where only ticks are written, a tick in one column excludes the other classes.
        has_negatives = False in booleans or is_numeric
        self._requires_all = has_negatives and settings.blank_label is None
        if len(names) == 1 and "" in cells and not has_negatives and settings.blank_label is None:
            raise SalnetError(f"{names[0]} has blank cells. Name their class: dataset.blank_label.")

    def _parse(self, cells: tuple[str, ...]) -> Labels:
        labels, blank_label = self._parse_cells(cells), self._settings.blank_label
        return (str(blank_label),) if labels is None and blank_label is not None else labels

    def _parse_indicators(self, cells: tuple[str, ...]) -> Labels:
        settings, threshold = self._settings, self._settings.label_threshold
        filled = {name: cell for name, cell in zip(self._names, cells, strict=True) if cell}
        present = []
        for name, cell in filled.items():
            value = _parse_boolean(cell) if threshold is None else _parse_number(cell) >= threshold
            if value is None:
                raise SalnetError(f"{name} is {cell!r}, not 0 or 1 (see dataset.columns.label)")
            present += [name] if value else []
        if self._normal_name not in filled:
            is_unknown = "" in cells and (self._requires_all or not present)
            return None if is_unknown else tuple(present)
        if self._normal_name not in present:
            return tuple(present) or settings.label_names[1:]
        if len(present) > 1:
            raise SalnetError(f"is both {' and '.join(present)} (see dataset.columns.label)")
        default_name = present[0] if len(cells) > 1 else settings.label_names[0]
        return (default_name if settings.background is None else str(settings.background),)

    def _parse_names(self, cells: tuple[str, ...]) -> Labels:
        cell, settings, separator = cells[0], self._settings, self._settings.label_separator
        if not cell:
            return None
        if settings.label_threshold is not None:
            return (settings.label_names[_parse_number(cell) >= settings.label_threshold],)
        if separator is None and re.fullmatch(r"\d+,\d+", cell):
            remedy = "Set dataset.label_threshold or dataset.label_separator"
            raise SalnetError(f"{cell!r} is one number or two labels. {remedy}")
        parts = cell.split(separator) if separator else re.split("[,;|]", cell)
        if is_list := cell[0] + cell[-1] == "[]":  # as Python, NumPy or JSON prints it
            parts = list(map("".join, re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", cell[1:-1])))
        names = tuple(normalize_integer(" ".join(part.split())) for part in parts if part.strip())
        return names if names or is_list else None


def _match_verdict(name: str) -> re.Match[str] | None:
    return _VERDICT.fullmatch("".join(split_words(name)))


def _find_normal_column(names: list[str], settings: DatasetSettings) -> str | None:
    """Return the indicator column in which yes denotes a normal image, if there is one."""
    normal, ambiguous = [], []
    for name in names:
        if fold_case(name) == fold_case(str(settings.background)):
            return name
        if match := _match_verdict(name):
            is_negated = bool(match["negation"] or match["free"])
            normal += [name] if bool(match["normal"]) != is_negated else []
        elif len(names) == 1 or any(re.fullmatch(_NORMAL, word) for word in split_words(name)):
            ambiguous += [] if isinstance(settings.columns.label, list) else [name]
    if ambiguous or len(normal) > 1:
        raise SalnetError(
            f"The meaning of yes in {', '.join(ambiguous or normal)} is ambiguous. Set "
            "dataset.background=COLUMN if it marks normal images, or list the columns that mark "
            "classes as dataset.columns.label=[COLUMN]."
        )
    return normal[0] if normal else None


def _check_names(cells: set[str], separator: str | None) -> None:
    """Raise if the distinct `cells` of a label column hold JSON, or labels separated by spaces."""
    if record := next((cell for cell in cells if re.match(r"[\[\s]*\{", cell)), None):
        raise SalnetError(f"The label {record[:60]} is JSON. Use Label Studio's JSON export.")
    if separator or any(re.search(r"[,;|\[]", cell) for cell in cells):
        return
    word_sets = {frozenset(cell.split()): cell for cell in sorted(cells)}
    counts = Counter(word for words in word_sets for word in words)
    phrases = {words: cell for words, cell in word_sets.items() if len(words) > 1}
    remedy = "Set dataset.label_separator=' ' if it is several labels, or ';' if it is one."
    for words, cell in phrases.items():
        is_shared = all(counts[word] > 1 for word in words)
        if is_shared and any(words - {word} in word_sets for word in words):
            raise SalnetError(f"{cell!r} is a combination of other labels. {remedy}")
    if phrases:
        console.print(f"Reading {min(phrases.values())!r} as one label. {remedy}")


def _parse_number(cell: str) -> float:
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise SalnetError(f"the comma in {cell!r} may mark decimals or thousands. Use a point")
    try:
        value = float(fold_case(cell).replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise SalnetError(f"{cell!r} is not a number, which dataset.label_threshold requires")
    return value
