"""Regions in COCO's format, which annotation tools and detectors read."""

import json
from collections.abc import Iterable

from salnet.features.cells import Size
from salnet.utils.settings import Config


class CocoRegions:
    """A COCO file. An id is an index into the inputs or `classes`, plus 1."""

    def __init__(self, classes: list[str], background: str | None) -> None:
        categories: list[Config] = [{"id": k, "name": name} for k, name in enumerate(classes, 1)]
        self._content = {"categories": [item for item in categories if item["name"] != background]}
        self._content |= {"images": [], "annotations": []}

    def add(
        self, index: int, name: str, size: Size, regions: Iterable[tuple[int, list[int], float]]
    ) -> None:
        """Record input `index`, with the class, COCO box and score of each of its `regions`."""
        entry = {"id": index + 1, "file_name": name, "width": size[1], "height": size[0]}
        self._content["images"].append(entry)
        annotations = self._content["annotations"]
        for label, box, score in regions:
            ids = {"id": len(annotations) + 1, "image_id": index + 1, "category_id": label + 1}
            region = {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "score": score}
            annotations.append({**ids, **region})

    def to_json(self) -> str:
        """Return the file's JSON."""
        info = {"description": "Regions found by salnet"}
        return json.dumps({"info": info, **self._content}, indent=1)
