"""`salnet predict MODEL -`."""

import io
import json
import os
import select
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import make_part, read_rows
from hypothesis import given
from hypothesis import strategies as st

from salnet.cli import main
from salnet.cli.predict import read_available_lines

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs its pipes and file names")


@pytest.fixture
def predict_stdin(sift_run, monkeypatch, capsys):
    def run(lines, *options, model=sift_run):
        text = b"\n".join(map(os.fsencode, lines))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
        capsys.readouterr()
        status = main(["predict", str(model), "-", *map(str, options), "--device", "cpu"])
        output = capsys.readouterr()
        sys.stderr.write(output.err)
        return status, [*map(json.loads, output.out.splitlines())]

    return run


def test_predict_stdin_matches_the_csv(predict_stdin, sift_run, stripes, tmp_path):
    paths = map(str, stripes.glob("*/[01].png"))
    main(["predict", str(sift_run), *paths, "--top=2", f"--csv={tmp_path}/out.csv"])
    rows = read_rows(tmp_path / "out.csv")
    status, records = predict_stdin([row["path"] for row in rows], "--top", 2)
    assert status == 0
    for row, record in zip(rows, records, strict=True):
        typed = {key: type(record[key])(cell) for key, cell in row.items()}
        assert record == pytest.approx(typed, abs=1e-4)


def test_predict_stdin_flags_errors_and_ends_with_drift(
    predict_stdin, inspection_file, tmp_path, capsys
):
    paths = [tmp_path / f"{seed}.png" for seed in range(100, 109)]
    for path in paths[1:]:
        make_part(int(path.stem)).point(lambda value: 0.8 * value).save(path)
    status, records = predict_stdin(paths, model=inspection_file)
    assert status == 1
    assert [(record["verdict"], record["flagged"]) for record in records[:2]] == [
        ("invalid", True),
        ("pass", False),
    ]
    assert "Drift: 8 of 8 images have a brightness of 10" in capsys.readouterr().err


@linux_only
def test_predict_stdin_marks_invalid_lines_and_continues(predict_stdin, stripes, tmp_path):
    (tmp_path / "cut.png").write_bytes((stripes / "flat/0.png").read_bytes()[:99])
    os.mkfifo(tmp_path / "pipe")
    latin = shutil.copy(stripes / "flat/0.png", tmp_path / "caf\udce9.png")
    invalid_lines = [tmp_path / name for name in ("gone.png", "cut.png", "pipe", ".")]
    invalid_lines += [b"\xff\xfe", "~\0", "x" * 5000, "x" * 300_000]
    status, records = predict_stdin(
        [f"\ufeff{stripes}/tall/0.png\r", " \r", "", *invalid_lines, latin]
    )
    assert status == 1
    assert [record.get("predicted") for record in records] == [
        "tall",
        *[None] * len(invalid_lines),
        "flat",
    ]
    assert all(list(record) == ["path", "error"] for record in records[1:-1])
    assert records[-1]["path"].endswith("caf\\udce9.png")


@linux_only
def test_predict_stdin_replies_to_each_line_until_stdout_closes(sift_run, stripes, monkeypatch):
    (stdin_reader, stdin_writer), (stdout_reader, stdout_writer) = os.pipe(), os.pipe()

    def run_client():
        with open(stdin_writer, "w", buffering=1) as paths:
            with open(stdout_reader, "rb", buffering=0) as records:
                for name in ("tall", "flat"):
                    print(stripes / name / "0.png", file=paths)
                    assert select.select([records], [], [], 60)[0]
                    assert json.loads(records.readline())["predicted"] == name
            print(stripes / "flat/1.png", file=paths)  # stdout is closed by now

    with (
        ThreadPoolExecutor() as pool,
        open(stdin_reader) as stdin,
        open(stdout_writer, "w") as stdout,
    ):
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr("sys.stdout", stdout)
        client = pool.submit(run_client)
        assert main(["predict", str(sift_run), "-", "--device", "cpu"]) == 0
    client.result()


def test_predict_stdin_replaces_only_each_images_own_maps(predict_stdin, stripes, tmp_path):
    image = Path(shutil.copy(stripes / "slant/0.png", tmp_path))
    paths = [stripes / "tall/0.png", stripes / "flat/0.png", image, stripes / "flat/0.png"]
    _, records = predict_stdin(paths, "--maps", tmp_path, "--masks", tmp_path)
    files = [(Path(record["map"]), Path(record["mask"])) for record in records]
    assert files[0][0].name == "0.map.png" and files[1] == files[3]
    assert sorted(tmp_path.iterdir()) == sorted([image, *chain(*files[:3])])
    assert image.read_bytes() == (stripes / "slant/0.png").read_bytes()


@pytest.mark.parametrize("option", ["--csv=a.csv", "--regions=a.json", "--to-label", "a.png"])
def test_predict_stdin_refuses_options_that_need_all_images(option, capsys):
    assert main(["predict", "no-model", "-", option]) == 1
    assert "-" in (message := capsys.readouterr().err) and "no-model" not in message


@given(st.lists(st.sampled_from(["a", "é", " é.", "a é "])), st.integers(1, 9))
def test_read_available_lines_with_any_chunk_size(lines, size):
    source = io.BytesIO("\r\n".join(lines).encode("utf-8-sig"))
    stream = SimpleNamespace(read1=lambda _: source.read(size))
    assert list(chain(*read_available_lines(stream))) == lines
