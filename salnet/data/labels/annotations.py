"""Readers of COCO JSON and Label Studio JSON, whose shapes become masks."""

import cmath
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from PIL import ExifTags, Image

from salnet.data.labels.image_paths import LOCAL_STORAGE, UPLOAD, PathResolver
from salnet.data.labels.regions import Drawing
from salnet.data.labels.rows import Row
from salnet.data.labels.table_files import read_text
from salnet.data.settings import Columns, DatasetSettings
from salnet.data.splits.groups import check_group_columns
from salnet.utils.errors import SalnetError

type _Fields = dict[str, object]


class _RunLengths(Struct):
    counts: list[int] | str
    size: tuple[int, int]


class _CocoObject(Struct):
    image_id: int | str
    category_id: int | str
    bbox: list[float] | None = None
    segmentation: list[list[float]] | _RunLengths | None = None
    attributes: object = None


class _CocoImage(Struct):
    id: int | str
    file_name: str
    height: float | None = None
    width: float | None = None


class _Coco(Struct):
    images: list[_Fields]
    annotations: list[_CocoObject]
    categories: list[_Fields]
    info: object = None


class _Shape(Struct):  # in percent of the image's width and height
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0
    rotation: float = 0
    points: list[tuple[float, float]] = []


class _Result(Struct):
    type: str
    from_name: str = ""
    value: _Fields = {}
    original_height: float = 0  # 0 unless the result is a region
    original_width: float = 0


class _Annotation(Struct):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(Struct):
    data: _Fields
    annotations: list[_Annotation] = []
    id: int | str | None = None


def read_export(file: Path, settings: DatasetSettings) -> list[Row]:
    """Read the COCO or Label Studio JSON in `file`."""
    try:
        text = read_text(file, settings.encoding)
        export = msgspec.json.decode(text, type=_Coco | list[_Task], strict=False)
        if isinstance(export, _Coco):
            rows, records = _read_coco(export, settings), export.images
        else:
            rows, records = _read_tasks(export, settings.columns), [task.data for task in export]
    except (msgspec.MsgspecError, KeyError) as error:
        raise SalnetError(
            f"Cannot read {file} as COCO, or as Label Studio's JSON (not JSON-MIN): {error}"
        ) from None
    if settings.groups is None and settings.columns.group is None:
        names = dict.fromkeys(name for record in records for name in record)
        check_group_columns({name: [record.get(name) for record in records] for name in names})
    resolver = PathResolver(file, settings.images)
    for row in rows:
        try:
            row.path = resolver.resolve(row.address)
        except SalnetError as error:
            row.error = str(error)
    if isinstance(export, _Coco):
        _orient_drawings(rows)
    return rows


def _get_field(fields: _Fields, name: str | int | None) -> str:
    if name not in (None, "none", *fields):
        raise SalnetError(f"dataset.columns names {name}, but an image has only {list(fields)}.")
    return "" if (value := fields.get(str(name))) is None else str(value)


def _read_coco(export: _Coco, settings: DatasetSettings) -> list[Row]:
    # Some tools write an id as a number in one list, and as a string in another.
    names = {str(item["id"]): " ".join(str(item["name"]).split()) for item in export.categories}
    objects = defaultdict(list)
    for item in export.annotations:
        objects[str(item.image_id)].append(item)
    rows: dict[str, Row] = {}
    for fields in export.images:
        image = msgspec.convert(fields, _CocoImage, strict=False)
        if (key := str(image.id)) in rows:
            raise SalnetError(f"Two images have the id {key}.")
        row = rows[key] = Row(f"image {key}", image.file_name)
        row.group = _get_field(fields, settings.columns.group)
        row.split = _get_field(fields, settings.columns.split)
        row.labels = tuple(sorted({names.get(str(item.category_id), "") for item in objects[key]}))
        size = round(image.height or 0), round(image.width or 0)
        polygons = [polygon for item in objects[key] for polygon in _get_polygons(item)]
        if any(len(polygon) % 2 or not all(size) for polygon in polygons):
            row.error = "its polygons need its width and height, and a y for each x"
        elif polygons:
            row.masks = (Drawing(row.address, *size, polygons),)
        for item in objects.pop(key):
            if isinstance(runs := item.segmentation, _RunLengths):
                row.masks += (Drawing(row.address, *runs.size, runs=[runs.counts]),)
            if not names.get(str(item.category_id)):
                row.error = f"the category {item.category_id} has no name"
        is_label_studio = LOCAL_STORAGE.search(row.address) or UPLOAD.search(row.address)
        if not row.labels and (is_label_studio or "Label Studio" in str(export.info)):
            raise SalnetError(
                f"{row.address} has no object, but Label Studio's COCO export also lists "
                "unlabelled tasks, brushes and choices that way. Use its JSON export."
            )
    return [*rows.values(), *(Row(f"an annotation with the image_id {key}", "") for key in objects)]


def _get_polygons(item: _CocoObject) -> list[list[float]]:
    """Return the polygons of `item`, or else its box, which CVAT rotates about its center."""
    if isinstance(item.segmentation, _RunLengths):
        return []
    polygons = [polygon for polygon in item.segmentation or () if len(polygon) > 4]
    if polygons or not item.bbox or len(item.bbox) < 4 or not any(item.bbox[2:4]):
        return polygons
    x, y, width, height = item.bbox[:4]
    attributes = item.attributes if isinstance(item.attributes, dict) else {}
    degrees = msgspec.convert(attributes.get("rotation") or 0, float, strict=False)
    return [_rotate_box(x, y, width, height, degrees, pivot=complex(width, height) / 2)]


def _orient_drawings(rows: list[Row]) -> None:
    """Align the drawings that have their image's size before its EXIF rotation by 90 degrees."""
    rotated, is_upright = [], True
    for row in rows:
        for drawing in [mask for mask in row.masks if isinstance(mask, Drawing)]:
            with suppress(OSError), Image.open(row.path) as image:  # `check_images` reports errors
                tag = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else 1
                if tag in (5, 6, 7, 8) and image.width == drawing.width != drawing.height:
                    rotated.append((drawing, tag))
                    points = np.concatenate([[0, 0], *drawing.polygons]).reshape(-1, 2)
                    is_upright &= bool((points / (image.height, image.width)).max() < 1.05)
    # Label Studio writes upright shapes. One outside the upright image shows that a tool does not.
    for drawing, tag in rotated:
        if is_upright and drawing.polygons:
            drawing.height, drawing.width = drawing.width, drawing.height
        else:
            drawing.orientation = tag


def _read_tasks(tasks: list[_Task], columns: Columns) -> list[Row]:
    """Return a row for each annotation, so that annotators who disagree are a conflict."""
    results = [result for task in tasks for item in task.annotations for result in item.result]
    # An empty annotation means "no object" only in a project whose labels are all on regions.
    is_detection = all(r.original_width for r in results if _list_labels([r], columns.label))
    rows = []
    for index, task in enumerate(tasks, 1):
        keys = [key for key in task.data if key in ("image", "img") or len(task.data) == 1]
        if not isinstance(url := task.data.get(str(columns.path or min(keys, default=""))), str):
            raise SalnetError(f"Set dataset.columns.path to one of the keys {list(task.data)}.")
        group, split = _get_field(task.data, columns.group), _get_field(task.data, columns.split)
        row = Row(f"task {task.id or index}", url, None, group, split)
        completed = [item for item in task.annotations if not item.was_cancelled]
        rows += [] if completed else [row]
        for item in [item for item in completed if item.ground_truth] or completed:
            is_empty = is_detection and not any(result.original_width for result in item.result)
            labels = _list_labels(item.result, columns.label) or (() if is_empty else None)
            rows.append(replace(row, labels=labels, masks=_build_masks(item.result, url)))
    return rows


def _list_labels(results: list[_Result], controls: object) -> tuple[str, ...]:
    names: list[object] = []
    for result in results:
        if controls in (None, result.from_name) or (
            isinstance(controls, list) and result.from_name in controls
        ):
            values = result.value.get(result.type, [])
            if result.type == "choices" or result.type.endswith("labels"):
                names += msgspec.convert(values, list[int | str])
            elif result.type == "taxonomy":
                names += map("/".join, msgspec.convert(values, list[list[str]]))
    if not names and controls is None:  # an unlabelled region is still an object
        names = [result.from_name for result in results if result.original_width]
    return tuple(sorted({str(name).strip() for name in names}))


def _build_masks(results: list[_Result], name: str) -> tuple[Drawing, ...]:
    """Return no mask if a shape is unsupported: a partial one would mark it as background."""
    polygons, height, width = [], 0.0, 0.0
    for result in results:
        if result.type.startswith(("brush", "bitmask", "ellipse", "keypoint", "vector")):
            return ()
        if result.type.startswith(("rectangle", "polygon")) and result.original_width:
            shape = msgspec.convert(result.value, _Shape, strict=False)
            height, width = result.original_height, result.original_width
            scale = np.array([width, height]) / 100
            if len(shape.points) > 1:
                polygons.append(np.multiply(shape.points, scale).ravel().tolist())
            elif shape.width or shape.height:
                x, y, dx, dy = np.tile(scale, 2) * (shape.x, shape.y, shape.width, shape.height)
                polygons.append(_rotate_box(x, y, dx, dy, shape.rotation))
    return (Drawing(name, round(height), round(width), polygons),) if polygons else ()


def _rotate_box(
    x: float, y: float, width: float, height: float, degrees: float, pivot: complex = 0
) -> list[float]:
    """Return the corners after a clockwise rotation about the offset `pivot` from (x, y)."""
    offsets = np.array([0, width, complex(width, height), complex(0, height)]) - pivot
    corners = complex(x, y) + pivot + offsets * cmath.rect(1, math.radians(degrees))
    return [value for corner in corners.tolist() for value in (corner.real, corner.imag)]
