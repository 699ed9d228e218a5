import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from salnet.data.datasets.download import MD5, MIRRORS, locate_dataset
from salnet.data.settings import DatasetSettings
from salnet.utils.errors import SalnetError


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Publishes bytes on a loopback server, and gives salnet an empty data directory."""
    monkeypatch.setenv("SALNET_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, byte_count = files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:byte_count])

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()

    def publish(name, content, byte_count=None, md5=True):
        files[f"/{name}"] = content, byte_count
        dataset = name.split("_")[0]
        monkeypatch.setitem(MD5, dataset, hashlib.md5(content).hexdigest() if md5 is True else md5)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(MIRRORS, dataset, [*MIRRORS.get(dataset, []), url])

    yield publish
    server.shutdown()
    server.server_close()


def build_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


SCENES = build_zip({f"MITclass{index}/image.jpg": b"pixels" * 20 for index in range(15)})


def test_locate_first_valid_mirror(serve, monkeypatch):
    serve("scenes_1.zip", build_zip({"other/image.jpg": b""}))
    serve("scenes_2.zip", SCENES)
    root = locate_dataset(DatasetSettings("scenes"), "")
    assert {path.name for path in root.iterdir()} == {f"MITclass{index}" for index in range(15)}
    monkeypatch.setitem(MD5, "scenes", "0" * 32)  # so that another download would fail
    assert locate_dataset(DatasetSettings("scenes"), "") == root


@pytest.mark.parametrize(
    "options", [{"md5": "0" * 32}, {"byte_count": 900}, {"byte_count": 900, "md5": None}]
)
def test_locate_failed_download(serve, options, tmp_path):
    serve("set_1.zip", SCENES, **options)
    with pytest.raises(SalnetError, match=r"(?s)Expected LAYOUT.*could not be downloaded"):
        locate_dataset(DatasetSettings("set"), "LAYOUT")
    assert {file.name for file in (tmp_path / "data").iterdir()} <= {".set.lock"}


def test_locate_member_outside_directory(serve, tmp_path):
    members = {"../../escaped": b"x", str(tmp_path / "escaped"): b"x"}
    serve("zip_1.zip", build_zip(members))
    serve("tar_1.tgz", build_tar(members))
    root = locate_dataset(DatasetSettings("zip"), "")
    with pytest.raises(SalnetError):
        locate_dataset(DatasetSettings("tar"), "")
    assert all(file.is_relative_to(root) for file in tmp_path.rglob("escaped"))
