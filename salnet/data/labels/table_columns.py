"""Detection of a table's header and columns, and conversion of its cells to rows."""

import re
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, astuple

from salnet.data.labels.image_paths import PathResolver, fold_case
from salnet.data.labels.rows import Row
from salnet.data.labels.table_files import MAX_HEADER_ROW, Sheet, read_sheets
from salnet.data.labels.table_labels import LabelParser, is_indicator, normalize_integer
from salnet.data.settings import Columns, DatasetSettings
from salnet.data.splits.groups import ID_SUFFIX, check_group_columns
from salnet.utils.errors import SalnetError, format_list
from salnet.utils.progress import console

# Conventional headers, without case or punctuation, in decreasing priority.
_HEADER_PATTERNS = {
    "path": [
        "paths?|(file|image|img|imagefile|relative|rel)path",
        "files?|filenames?|fname|imagefile(name)?|imagename|imgname",
        "images?|img|photo|picture",
        "imageid|imgid",
        "name",
        "id",
    ],
    "label": [
        "labels?|labelname|class|classes|classname",
        "category|categories|target|tags?|choice|diagnosis|defecttype|verdict",
    ],
    "group": [
        "group(s|id|name)?",
        f"(patient|subject){ID_SUFFIX}?",
        f"partid|(case|lesion){ID_SUFFIX}|(panel|specimen|serial){ID_SUFFIX}?",
    ],
    "split": ["splits?|datasplit", "set|subset|partition"],
    "mask": ["masks?|mask(path|file|filename)"],
}
_FILE_NAME = re.compile(r"\.[a-zA-Z]+$")
_ROW_TOKEN = re.compile(r"[^\s,;|]+(?: [^\s,;|]+)*")
_PATH_HEADER = re.compile("|".join(_HEADER_PATTERNS["path"]))
_ANY_HEADER = re.compile("|".join(map("|".join, _HEADER_PATTERNS.values())))


def read_table(file: Path, settings: DatasetSettings) -> list[Row]:
    """Read the table in `file`. Rows are numbered as in a spreadsheet."""
    sheet = _select_sheet(file, settings)
    start = _find_data_start(sheet, settings.columns)
    if not any(map(any, body := sheet[start:])):
        raise SalnetError(f"{file} has no rows of images.")
    header = sheet[start - 1] if start else [f"column {index}" for index in range(len(body[0]))]
    roles, label_columns = _assign_roles(header, body, settings, has_header=start > 0)
    label_cells = [tuple(cells[index] for index in label_columns) for cells in body]
    values = set().union(*(label_cells[i] for i, cells in enumerate(body) if cells[roles["path"]]))
    parser = LabelParser([header[i] for i in label_columns], values, settings, "label" in roles)
    resolver = PathResolver(file, settings.images)
    width = max(index + 1 for index, name in enumerate(header) if name)
    rows = []
    for index, cells in enumerate(body):
        fields = {role: cells[column] for role, column in roles.items()}
        if not (fields["path"] or any(label_cells[index])):
            continue
        group, split = normalize_integer(fields.get("group", "")), fields.get("split", "")
        rows.append(row := Row(f"row {start + index + 1}", fields["path"], None, group, split))
        try:
            _check_quoting(cells, width, resolver)
            row.labels = parser.parse(label_cells[index])
            if mask := fields.get("mask"):  # `check_masks` reports a missing one
                row.masks = (Path(resolver.resolve(mask) or file.parent / mask),)
            row.path = resolver.resolve(row.address)
        except SalnetError as error:
            row.error = str(error)
    return rows


def _check_quoting(cells: list[str], width: int, resolver: PathResolver) -> None:
    if any(cells[width:]):
        raise SalnetError("has more cells than the header. Quote a cell that holds the delimiter")
    for cell in cells:
        if "\n" in cell and any(map(resolver.resolve, _ROW_TOKEN.findall(cell))):
            raise SalnetError(f"a stray quote joins several rows into the cell {cell[:60]!r}")


def _select_sheet(file: Path, settings: DatasetSettings) -> Sheet:
    sheets = read_sheets(file, settings.encoding, partial(_score_header, columns=settings.columns))
    if settings.sheet is not None:
        names = [name for name in sheets if fold_case(name) == fold_case(str(settings.sheet))]
    else:
        names = [name for name in sheets if _find_data_start(sheets[name], settings.columns)]
        names = names or [name for name in sheets if sheets[name]] or list(sheets)[:1]
    if len(names) != 1:
        raise SalnetError(f"Select a sheet of {file} with dataset.sheet: {format_list(sheets)}.")
    return sheets[names[0]]


def _find_data_start(sheet: Sheet, columns: Columns) -> int:
    """Return the index of the row below the header, or 0 if there is no header."""
    scores = [_score_header(row, columns) for row in sheet[:MAX_HEADER_ROW]]
    if not any(scores):
        return 0
    start = scores.index(max(scores)) + 1
    return start + (scores[start : start + 1] == [max(scores)])  # merged over two rows


def _score_header(row: list[str], columns: Columns) -> int:
    """Count the cells of `row` that name a column; 0 unless one names the path column."""
    keys = [_get_key(cell) for cell in row]
    requested = {_get_key(name) for name in astuple(columns) if isinstance(name, str)}
    requested = {key for key in requested if key != "none" and not key.isdecimal()}
    # A class may be called "photo", but no image is.
    path_keys = keys[int(str(columns.path)) :][:1] if str(columns.path).isdecimal() else keys
    path_name = _get_key(str(columns.path))
    if not any(_PATH_HEADER.fullmatch(key) or key in requested & {path_name} for key in path_keys):
        return 0
    return sum(1 for key in set(keys) if key in requested or _ANY_HEADER.fullmatch(key))


def _assign_roles(
    header: list[str], body: Sheet, settings: DatasetSettings, has_header: bool
) -> tuple[dict[str, int], list[int]]:
    """Return the index of each role's column, and the indices of all label columns."""
    shown = header if has_header else next(filter(any, body))
    hint = f"The columns are {format_list(f'{i} ({name})' for i, name in enumerate(shown) if name)}"
    requested = asdict(settings.columns) | ({"group": "none"} if settings.groups else {})
    listed = requested.pop("label") if isinstance(requested["label"], list) else []
    matches = {role: _find_column(role, name, header, hint) for role, name in requested.items()}
    roles = {role: index for role, indices in matches.items() for index in indices}
    columns = list(zip(*body, strict=True))
    has_files = "mask" in roles and any(map(_FILE_NAME.search, columns[roles["mask"]]))
    if requested["mask"] is None and not has_files:
        roles.pop("mask", None)  # it may be a class
    unused = [index for index, name in enumerate(header) if name and index not in roles.values()]
    labels = matches.get("label", [])
    labels += [index for name in listed for index in _find_column("label", name, header, hint)]
    labels = labels or [index for index in unused if has_header and is_indicator(columns[index])]
    if not labels or "path" not in roles:
        role = "label" if "path" in roles else "path"
        raise SalnetError(f"{hint}. Set dataset.columns.{role} to a name or an index.")
    if requested["group"] is None:
        unassigned = {header[index]: columns[index] for index in unused if index not in labels}
        check_group_columns(unassigned, columns[roles["group"]] if "group" in roles else ())
    names = {role: header[index] for role, index in roles.items()}
    names["label"] = format_list(header[index] for index in labels)
    console.print("Columns: " + "; ".join(f"{role} from {name}" for role, name in names.items()))
    return roles, labels


def _find_column(role: str, name: str | int | None, header: list[str], hint: str) -> list[int]:
    """Return the one index, or none, of the column `name`, or of a conventional one for `role`."""
    keys = [_get_key(cell) for cell in header]
    if name is None:
        patterns = _HEADER_PATTERNS[role]
        tiers = [[i for i, key in enumerate(keys) if re.fullmatch(p, key)] for p in patterns]
        indices = next(filter(None, tiers), [])
    elif str(name).isdecimal():
        indices = [int(name)] if int(name) < len(header) else []
    else:
        indices = [index for index, cell in enumerate(header) if cell == name]
        indices = indices or [i for i, key in enumerate(keys) if key == _get_key(str(name))]
    if not indices and name not in (None, "none"):
        raise SalnetError(f"dataset.columns.{role}={name} is not a column. {hint}.")
    if len(indices) > 1:
        candidates = format_list(header[index] for index in indices)
        raise SalnetError(f"{candidates} could each be the {role}. Set dataset.columns.{role}.")
    return indices


def _get_key(name: str) -> str:
    return re.sub(r"[\W_]", "", fold_case(name))
