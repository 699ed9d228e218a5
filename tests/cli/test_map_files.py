"""File names of overlays and masks."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from salnet.cli.map_files import write_maps

SOURCES = st.builds(
    Path, st.sampled_from("abc"), st.sampled_from(["x", "X", "x-2", "é", "e\u0301"])
)


def write_masks(sources, directory):
    renderers = [lambda: Image.new("L", (2, 2))] * len(sources)
    return [path.name for path in write_maps(renderers, sources, directory, ".png")]


def test_write_maps_replaces_only_the_same_sources_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = write_masks([Path("private/x.jpg"), Path("b/X.jpg")], tmp_path)
    assert first == "x.png"
    assert second.removeprefix("X-").removesuffix(".png").isdecimal()
    assert write_masks([tmp_path / "b/../private/x.jpg"], tmp_path) == [first]
    assert b"private" not in (tmp_path / first).read_bytes()
    (tmp_path / first).unlink()
    assert write_masks([Path("b/X.jpg")], tmp_path) == [second]


def test_write_maps_never_replaces_other_files(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "image.png")
    (tmp_path / "text.png").write_text("notes")
    (tmp_path / "directory.png").mkdir()
    (tmp_path / "empty.png").touch()
    existing = sorted(tmp_path.iterdir())
    assert not set(write_masks(existing, tmp_path)) & {path.name for path in existing}


@given(st.lists(st.lists(SOURCES, max_size=5), max_size=3))
def test_write_maps_never_gives_two_sources_one_file(tmp_path_factory, batches):
    directory, owners = tmp_path_factory.mktemp("maps"), {}
    for sources in batches:
        names = write_masks(sources, directory)
        assert write_masks(sources, directory) == names
        for source, name in zip(sources, names, strict=True):
            assert owners.setdefault(name, source) == source
