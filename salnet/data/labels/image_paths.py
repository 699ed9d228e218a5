"""Resolution of a table's image addresses (paths and URLs) to local files."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from salnet.data.images.formats import is_image_file
from salnet.utils.errors import SalnetError

# Label Studio's two storage types. It prefixes the name of an upload with eight hex digits.
LOCAL_STORAGE = re.compile(r"local-files/?\?d=(.*)")
UPLOAD = re.compile(r"(?:^|[/\\=])upload[/\\]\d+[/\\][0-9a-f]{8}-([^?]+)")
_EXTERNAL = re.compile(r"/|\.\./|[a-zA-Z][\w+]*:/")  # also drives and URLs


def fold_case(name: str) -> str:
    """Normalize the letter case and the Unicode form of `name`."""
    return unicodedata.normalize("NFKC", name).casefold()


class PathResolver:
    """Resolves the addresses in `table`, relative to the directory `images` if that is set."""

    def __init__(self, table: Path, images: str | None) -> None:
        names = [".", "images", "../images"]
        if table.suffix == ".json":  # the layouts of CVAT and COCO
            subset = table.stem.removeprefix("instances_")
            names = [f"../images/{subset}", f"../{subset}", *names]
        bases = [table.parent / name for name in names]
        self._bases = [Path(images).expanduser()] if images else bases
        self._outer_bases = [] if images else [table.parent / ".."]  # as in VisA
        self._is_explicit = bool(images)
        if images and not self._bases[0].is_dir():
            raise SalnetError(f"dataset.images: {images} is not a directory.")
        self._directories, self._entries = cache(self._find_directories), cache(_index_directory)
        self._sources: dict[str, str] = {}  # the first external path that matched each file

    def resolve(self, address: str) -> str:
        """Return the file that `address` denotes, or "" if none. Raise if it is ambiguous."""
        path = address.partition("uploaded/?filepath=")[2] or address
        stored, upload = LOCAL_STORAGE.search(path), UPLOAD.search(unquote(path))
        if stored or upload or "://" in path:
            path = unquote(stored[1] if stored else path.partition("?")[0])
        directory, slash, name = (path := path.replace("\\", "/")).rpartition("/")
        if not name:
            return ""
        if stored and directory and os.path.isfile(f"/{path}"):  # the default document root
            return f"/{path}"
        # Only an external path may lose leading directories: bad/1.png never matches 1.png.
        is_external = bool(stored or upload or _EXTERNAL.match(path))
        keeps_parent = bool(stored) and not self._is_explicit
        directories = self._directories(directory + slash, is_external, keeps_parent)
        files = self._find_files(directories, name, is_external)
        if upload and not files:
            files = self._find_files(directories, upload[1], is_external)
        if len(files) > 1:
            raise SalnetError(f"{address} could be any of {', '.join(files)}")
        if files and is_external and self._sources.setdefault(files[0], path) != path:
            raise SalnetError(f"both {path} and {self._sources[files[0]]} match {files[0]}")
        return files[0] if files else ""

    def _find_files(self, directories: list[str], name: str, search_all: bool) -> list[str]:
        files: list[str] = []
        for directory in directories:
            path = f"{directory}/{name}"
            files += [path] if os.path.isfile(path) else self._entries(directory)[fold_case(name)]
            if files and not search_all:
                break
        return files

    def _find_directories(self, path: str, is_external: bool, keeps_parent: bool) -> list[str]:
        """Return the existing directories that match the longest suffix of `path`."""
        if path.startswith(("/", "~/")) and os.path.isdir(os.path.expanduser(path)):
            return [os.path.normpath(os.path.expanduser(path))]
        parts = [part for part in path.split("/") if part not in ("", ".")]
        for start in range(max(1, len(parts) + 1 - keeps_parent) if is_external else 1):
            bases = self._bases + self._outer_bases if parts[start:] else self._bases
            candidates = [self._join(str(base), parts[start:]) for base in bases]
            unique: dict[str, str] = {}
            for candidate in filter(os.path.isdir, candidates):
                # normpath is wrong where ".." follows a symbolic link.
                real, simple = os.path.realpath(candidate), os.path.normpath(candidate)
                unique.setdefault(real, simple if os.path.realpath(simple) == real else candidate)
            if unique:
                return list(unique.values())
        return []

    def _join(self, directory: str, parts: list[str]) -> str:
        for part in parts:
            is_exact = os.path.isdir(f"{directory}/{part}")
            matches = [] if is_exact else self._entries(directory)[f"{fold_case(part)}/"]
            directory = matches[0] if len(matches) == 1 else f"{directory}/{part}"
        return directory


def _index_directory(directory: str) -> dict[str, list[str]]:
    """Index the entries by case-folded name, by stem, and by name as sanitized on upload."""
    index = defaultdict(list)
    _, subdirectories, files = next(os.walk(directory), (directory, [], []))
    for name in subdirectories:
        index[f"{fold_case(name)}/"].append(f"{directory}/{name}")
    for name in sorted(name for name in files if is_image_file(Path(directory, name))):
        key = fold_case(name)
        for alias in {key, key.rpartition(".")[0], re.sub(r"[^-\w.]", "", key.replace(" ", "_"))}:
            index[alias].append(f"{directory}/{name}")
    return index
