"""The HTTP application, under uvicorn on a loopback port."""

import base64
import io
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection

import httpx2
import numpy as np
import pytest
import safetensors
import uvicorn
from helpers import make_part, save_with_orientation
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import salnet
from salnet.cli import main
from salnet.methods.rendering import encode_image
from salnet.serving.app import ServerSettings, create_app
from salnet.serving.predictor import Predictor

SETTINGS = ServerSettings("c0ffee", b"", 4, max_megabytes=1, max_megapixels=1, upload_timeout=60)
GOOD, DEFECTIVE = (encode_image(make_part(100, flag), "PNG") for flag in (False, True))


@contextmanager
def run_server(model, **settings):
    app = create_app(Predictor(model, 20, explains=True), replace(SETTINGS, **settings))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        pool.submit(server.run, [listener])
        try:
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True


@pytest.fixture(scope="module")
def model(inspection_file):
    return salnet.load(inspection_file)


@pytest.fixture(scope="module")
def client(model):
    with run_server(model) as client:
        yield client


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(item.value for item in samples if item[:2] == (f"salnet_{name}", labels))


def start_upload(port, length, **headers):
    """Send the headers of a request whose body has `length` bytes."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", "/predict", headers={"Content-Length": length, **headers})
    return connection


def assert_rejected(response, status, cause):
    content = response.json()
    assert (response.status_code, content["verdict"], content["flagged"]) == (
        status,
        "invalid",
        True,
    )
    assert cause in content["error"]


def decode_png(text):
    return np.array(Image.open(io.BytesIO(base64.b64decode(text))))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "heic"])
def test_predict_matches_the_command_line(client, inspection_file, suffix, tmp_path, monkeypatch):
    image, path = make_part(100, True).resize((480, 320)), tmp_path / f"part.{suffix}"
    if suffix == "heic":
        pytest.importorskip("pillow_heif").from_pillow(image).save(
            path, enc_params={"preset": "ultrafast"}
        )
    else:
        save_with_orientation(image, path, 6)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(path))))
    monkeypatch.setattr("sys.stdout", stdout := io.StringIO())
    main(["predict", str(inspection_file), "-", f"--maps={tmp_path}", f"--masks={tmp_path}"])
    expected = json.loads(stdout.getvalue())
    record = client.post("/predict?overlay=true&mask=1", content=path.read_bytes()).json()
    for field, column in (("overlay", "map"), ("mask", "mask")):
        assert np.array_equal(decode_png(record[field]), Image.open(expected.pop(column)))
    del expected["path"]
    assert {key: record[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_predict_returns_verdicts_scores_and_regions(client, model):
    contents = GOOD, DEFECTIVE, encode_image(Image.new("L", (96, 64)), "PNG")
    good, failed, black = (client.post("/predict", content=item).json() for item in contents)
    assert [item["verdict"] for item in (good, failed, black)] == ["pass", "fail", "invalid"]
    assert good["regions"] == black["regions"] == [] and good["overlay"] is None
    assert (failed["defect_class"], failed["checksum"]) == ("dent", "c0ffee")
    assert good["alarm"] < good["threshold"] < failed["alarm"]
    expected = model([make_part(100, True)])[0].tolist()
    assert [failed["scores"][name] for name in model.classes] == pytest.approx(expected, abs=1e-4)
    ((left, top, width, height),) = (region["bbox"] for region in failed["regions"])
    assert client.post("/predict?regions=false", content=DEFECTIVE).json()["regions"] is None
    assert left < 60 < left + width < 90 and top < 28 < top + height < 56


def test_predict_accepts_chunks_and_forms(client):
    for body in (
        {"content": iter([DEFECTIVE[:99], DEFECTIVE[99:]])},
        {"content": DEFECTIVE, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"files": {"any": ("../part.png", DEFECTIVE)}, "data": {"line": "3"}},
    ):
        assert client.post("/predict", **body).json()["verdict"] == "fail"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"content": b""}, 400, "empty"),
        ({"content": GOOD[:999]}, 400, "truncated"),
        ({"content": os.fsencode(__file__)}, 400, "not an image"),
        ({"content": encode_image(Image.new("1", (1001, 1000)), "PNG")}, 400, "1 megapixels"),
        ({"content": encode_image(Image.new("1", (1001, 1000)), "TIFF")}, 400, "1 megapixels"),
        ({"content": bytes(10**6 + 1)}, 413, "--max-megabytes 1"),
        ({"content": [bytes(10**5)] * 11}, 413, "--max-megabytes 1"),
        ({"files": [("a", GOOD), ("b", GOOD)]}, 400, "Too many files"),
        ({"files": {"image": (None, "part.png")}}, 400, "no file"),
        ({"content": GOOD, "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": GOOD, "params": {"mask": "maybe"}}, 400, "mask"),
        ({"content": GOOD, "headers": {"Origin": "http://other.test"}}, 403, "Origin"),
        ({"content": GOOD, "headers": {"Origin": "null"}}, 403, "Origin"),
        ({"content": GOOD, "headers": {"Host": "rebound.test"}}, 403, "Host"),
    ],
)
def test_predict_rejects_a_bad_request_with_its_cause(client, body, status, cause):
    error_count = read_metric(client, "errors_total", status=str(status))
    assert_rejected(client.post("/predict", **body), status, cause)
    assert read_metric(client, "errors_total", status=str(status)) == error_count + 1
    assert read_metric(client, "queue_length") == 0


def test_predict_rejects_an_oversized_body_before_or_after_it_is_sent(client):
    with start_upload(client.base_url.port, 10**9).getresponse() as response:
        assert response.status == 413
    with pytest.raises(urllib.error.HTTPError, match="413"):  # it reads only after sending
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{client.base_url}/predict", bytes(30 * 10**6))


def test_predict_counts_uploads_in_the_queue_until_they_are_abandoned(client):
    uploads = [start_upload(client.base_url.port, 99) for _ in range(SETTINGS.queue_size)]
    wait_until(lambda: read_metric(client, "queue_length") == SETTINGS.queue_size)
    assert_rejected(client.post("/predict", content=GOOD), 503, "--queue-size 4")
    for upload in uploads:
        upload.close()
    wait_until(lambda: read_metric(client, "queue_length") == 0)


def test_predict_times_out_on_a_stalled_upload(model):
    with run_server(model, upload_timeout=0.01) as client:
        assert start_upload(client.base_url.port, 99).getresponse().status == 408


def test_predict_batches_waiting_requests_and_isolates_a_failure(model):
    has_started, may_continue = threading.Event(), threading.Event()

    def block_or_fail(_, inputs):
        has_started.set()
        assert may_continue.wait(60) and all(len(pixels) == 3 for pixels in inputs[0])

    gray = encode_image(make_part(100).convert("L"), "PNG")
    with run_server(model, queue_size=9) as client, ThreadPoolExecutor(5) as pool:
        with model.extractor.register_forward_pre_hook(block_or_fail):
            futures = [pool.submit(client.post, "/predict", content=GOOD)]
            assert has_started.wait(60)
            for content in (gray, DEFECTIVE, GOOD, DEFECTIVE):
                futures.append(pool.submit(client.post, "/predict", content=content))
            wait_until(lambda: read_metric(client, "queue_length") == 5)
            assert client.get("/health").json() == {"status": "ok", "checksum": "c0ffee"}
            assert_rejected(client.post("/predict", content=GOOD[:999]), 400, "truncated")
            may_continue.set()
            responses = [future.result() for future in futures]
        assert_rejected(responses.pop(1), 500, "failed")
        assert [item.json()["verdict"] for item in responses] == ["pass", "fail", "pass", "fail"]
        assert read_metric(client, "batch_size_count") < read_metric(client, "batch_size_sum") == 5
        assert read_metric(client, "verdicts_total", verdict="pass") == 2
        assert read_metric(client, "classes_total", class_name="dent") == 2
        assert read_metric(client, "latency_seconds_count") == 4


def test_predict_without_a_normal_class_has_no_verdict(example):
    with run_server(example["model"]) as client:
        content = encode_image(example["images"][1], "PNG")
        record = client.post("/predict?overlay=true", content=content).json()
    assert (record["verdict"], record["flagged"], record["predicted"]) == (None, None, "tall")
    assert decode_png(record["overlay"]).shape == (48, 64, 3)


def test_get_metrics_reports_drift(client):
    for _ in range(8):
        client.post(
            "/predict", content=encode_image(make_part(100, True).rotate(90, expand=True), "PNG")
        )
    assert read_metric(client, "drift", statistic="height") == 1
    assert read_metric(client, "drift_median", statistic="height", images="training") == 64
    assert read_metric(client, "drift_median", statistic="height", images="recent") >= 96


def test_openapi_page_is_typed_and_self_contained(client):
    assert "http" not in client.get("/docs").text
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    schemas = {
        key: item["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        for key, item in operation["responses"].items()
    }
    assert schemas == {"200": "Record", "4XX": "Failure", "5XX": "Failure"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_serve_checks_the_token_and_finishes_uploads_on_sigterm(
    inspection_file, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text("\ufeffsecret\r\n", "utf-8")
    reader, writer = os.pipe()

    def run_client():
        with open(reader) as stdout:
            url = stdout.readline().split()[-1]
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
            try:
                with safetensors.safe_open(inspection_file, "pt") as file:
                    assert client.get("/health").json()["checksum"] == file.metadata()["checksum"]
                assert_rejected(client.get("/metrics"), 401, "token")
                for value in (b"Bearer secre", b"Bearer \xe9", b"secret"):
                    client.headers = {"Authorization": value}
                    assert_rejected(client.post("/predict", content=GOOD), 401, "token")
                client.headers = headers = {"Authorization": "Bearer secret", "Host": "line.test"}
                upload = start_upload(client.base_url.port, len(DEFECTIVE), **headers)
                wait_until(lambda: read_metric(client, "queue_length") == 1)
                idle = HTTPConnection("127.0.0.1", client.base_url.port)
                idle.request("GET", "/health")
                idle.getresponse().read()
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
        assert select.select([idle.sock], [], [], 60)[0]  # closed: the shutdown has begun
        upload.send(DEFECTIVE)
        return json.load(upload.getresponse())["verdict"]

    handler = signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor() as pool, open(writer, "w") as stdout:
        monkeypatch.setattr("sys.stdout", stdout)
        verdict = pool.submit(run_client)
        arguments = [str(inspection_file), "--port=0", f"--token-file={tmp_path}/token"]
        status = main(["serve", *arguments, "--device=cpu"])
    signal.signal(signal.SIGTERM, handler)
    assert (status, verdict.result()) == (0, "fail")


def test_serve_refuses_bad_settings_before_loading(client, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SALNET_TOKEN", " ")
    (tmp_path / "token").write_text("\n")
    for option, cause in {
        "--host=0.0.0.0": "SALNET_TOKEN",
        f"--port={client.base_url.port}": f"--port {client.base_url.port}",
        "--port=99999": "--port 99999",
        f"--token-file={tmp_path}/token": "is empty",
    }.items():
        assert main(["serve", "no-model", option]) == 1
        assert cause in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "no-model"]) == 1
    assert "[serve]" in capsys.readouterr().err
