"""Locating a data set on disk, or downloading it atomically."""

import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from shutil import rmtree

from filelock import FileLock

from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError
from salnet.utils.files import get_data_directory
from salnet.utils.progress import console

# Archives' URLs, or classes of torchvision.datasets, to try in order.
MIRRORS = {
    "caltech101": ["Caltech101"],
    "caltech256": ["Caltech256"],
    "flowers102": ["Flowers102"],
    "ppmi": ["http://vision.stanford.edu/Datasets/norm_ppmi_12class.zip"],
    "scene15": [
        "https://web.archive.org/web/20070829035029/http://www-cvr.ai.uiuc.edu/ponce_grp/data/"
        "scene_categories/scene_categories.zip",
        "http://www.cs.illinois.edu/homes/slazebni/research/scene_categories.zip",
    ],
    "voc2007": ["VOCDetection"],
    "willow": ["http://www.di.ens.fr/willow/research/stillactions/willowactions.zip"],
}
MD5 = {"ppmi": "88118d8c6b50d72f0bb37a89269185ab", "scene15": "58828019197b2ad0a7efb472e7a85c2a"}


def locate_dataset(settings: DatasetSettings, layout: str, marker: str | None = None) -> Path:
    """Return the data set's directory, or the shallowest `marker` in it. Errors give `layout`."""
    root, errors = Path(settings.root or get_data_directory() / settings.name).expanduser(), ""
    for mirror in MIRRORS.get(settings.name, []):
        if not settings.root and not any(root.glob("*")):
            console.print(f"Downloading {settings.name} from {mirror} to {root}")
            try:
                fill_atomically(root, partial(_download, mirror, MD5.get(settings.name)))
            except Exception as error:  # from the network, a checksum or any archive format
                errors += f"\n  {mirror} could not be downloaded: {error}"
    if not root.is_dir():
        raise SalnetError(f"{root} is not a directory. Expected {layout}, as dataset.root.{errors}")
    if marker is None:
        return root
    for depth in range(4):
        for path in sorted(root.glob("*/" * depth + marker)):
            if "__MACOSX" not in path.parts:
                return path
    raise SalnetError(f"{root} has no {marker}. Expected {layout}.{errors}")


def fill_atomically(root: Path, fill: Callable[[Path], None]) -> None:
    """Create `root` only once `fill` has succeeded. Of several processes, one does the work."""
    root.parent.mkdir(parents=True, exist_ok=True)
    staging = root.with_name(f".{root.name}.part")
    with FileLock(root.with_name(f".{root.name}.lock")):
        if any(root.glob("*")):
            return
        rmtree(staging, ignore_errors=True)  # left by a killed process
        staging.mkdir()
        try:
            fill(staging)
            staging.replace(root)
        finally:
            rmtree(staging, ignore_errors=True)


def _download(mirror: str, md5: str | None, directory: Path) -> None:
    from torchvision import datasets
    from torchvision.datasets.utils import download_and_extract_archive

    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)  # torchvision sets none
    try:
        if "://" in mirror:
            download_and_extract_archive(mirror, directory, md5=md5, remove_finished=True)
        elif mirror == "VOCDetection":
            for split in ("trainval", "test"):
                datasets.VOCDetection(directory, "2007", split, download=True)
        else:
            getattr(datasets, mirror)(directory, download=True)
    finally:
        socket.setdefaulttimeout(default_timeout)
