"""Readers of CSV, spreadsheet and Parquet files, which return cells of text."""

import csv
import io
import re
import zipfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from python_calamine import CalamineWorkbook

from salnet.utils.errors import SalnetError
from salnet.utils.imports import isolate_imports

MAX_HEADER_ROW = 50

type Sheet = list[list[str]]  # rows of equal length, including titles and empty rows


def read_text(file: Path, encoding: str) -> str:
    """Read `file`, or raise an error that explains how to set its `encoding`."""
    try:
        return file.read_text(encoding)
    except (UnicodeError, LookupError, OSError) as error:
        raise SalnetError(
            f"Cannot read {file} as text: {error}. Save it as UTF-8, or set its encoding, as in "
            "dataset.encoding=cp1252 or dataset.encoding=utf-16."
        ) from None


def read_sheets(
    file: Path, encoding: str, score_header: Callable[[list[str]], int]
) -> dict[str, Sheet]:
    """Read the sheets of `file` by name. `score_header` of a row helps to choose the delimiter."""
    try:
        if file.suffix.lower() in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            return _read_workbook(file)
        if file.suffix.lower() in (".parquet", ".pq"):
            return {"": _read_parquet(file)}
        return {"": _parse_csv(read_text(file, encoding).replace("\0", ""), score_header)}
    except SalnetError:
        raise
    except Exception as error:  # each reader has its own exception types
        raise SalnetError(f"Cannot read {file} as a table: {error}") from error


def _format_cell(value: object) -> str:
    return "" if value is None or isinstance(value, bytes | dict) else str(value).strip()


def _read_workbook(file: Path) -> dict[str, Sheet]:
    is_ods = file.suffix.lower() == ".ods"  # calamine does not report its merged cells
    content = zipfile.Path(file, "content.xml").read_bytes() if is_ods else b""
    if re.search(rb'number-rows-spanned="(?!1")', content):
        raise SalnetError(f"{file} has merged cells. Save it as .xlsx, where they are supported.")
    sheets = {}
    with CalamineWorkbook.from_path(file) as workbook:
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
            rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
            for (top, left), (bottom, _) in [] if is_ods else sheet.merged_cell_ranges:
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            sheets[name] = rows
    return sheets


def _read_parquet(file: Path) -> Sheet:
    if not find_spec("pyarrow"):
        raise SalnetError(f"{file} needs the parquet extra: pip install pyarrow")
    with isolate_imports():
        from pyarrow.parquet import ParquetFile
    table = ParquetFile(file).read()
    rows = [list(map(_format_cell, row.values())) for row in table.to_pylist()]
    return [table.column_names, *rows]


def _parse_csv(text: str, score_header: Callable[[list[str]], int]) -> Sheet:
    # csv.Sniffer is misled by a title above the header, and by cells such as "crack;dent".
    lines = list(filter(str.strip, text.split("\n", MAX_HEADER_ROW)[:MAX_HEADER_ROW]))
    ranks = {}
    for delimiter in "\t;,| ":
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        divided = [row for row in rows if len(row) > 1]
        is_majority = delimiter != " " and 2 * len(divided) > len(lines)
        ranks[delimiter] = is_majority, any(map(score_header, divided)), len(divided)
    delimiter = max(ranks, key=ranks.__getitem__)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:  # a line break may be the only sign of a stray quote
            rows.append([cell if "\n" in cell.rstrip() else cell.strip() for cell in row])
    except csv.Error as error:
        raise csv.Error(f"{error}. Check row {len(rows) + 1} for a stray quote.") from None
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]
