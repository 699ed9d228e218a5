"""Take the metadata from the main pyproject.toml, so that there is one list of dependencies."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class WithoutCuda(MetadataHookInterface):
    """Replaces faiss-gpu with faiss-cpu."""

    def update(self, metadata: dict[str, Any]) -> None:
        """Fill in the dynamic fields of `metadata`."""
        project = tomllib.loads(Path(self.root, "../pyproject.toml").read_text("utf-8"))["project"]
        project["dependencies"] = [
            line.partition(";")[0] if line.startswith("faiss-cpu") else line
            for line in project["dependencies"]
            if not line.startswith("faiss-gpu")
        ]
        metadata.update({key: project[key] for key in metadata["dynamic"] if key in project})
