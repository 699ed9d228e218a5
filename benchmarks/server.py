"""`salnet serve` on loopback: its latency and throughput, or a soak test.

python benchmarks/server.py timings MODEL DIR --count 64
python benchmarks/server.py soak MODEL DIR --count 20000

Each ratio is given by wall-clock time and by CPU time. `predict` is timed without its start-up.
"""

from common import print_row

import argparse
import csv
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psutil
from PIL import Image

import salnet
from salnet.cli import main
from salnet.data.scanning import scan_directory
from salnet.methods.rendering import encode_image

CLIENT_COUNT, MAX_MEGABYTES, SOAK_STAGES = 8, 4, 10


@contextmanager
def run_server(model_path, *options):
    """Yield the server's process and its port."""
    command = ["-m", "salnet", "serve", model_path, "--port=0", *options]
    with psutil.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, int(server.stdout.readline().rpartition(":")[2])
        finally:
            server.terminate()


def post_image(connection, content, query=""):
    connection.request("POST", f"/predict{query}", content)
    response = connection.getresponse()
    return response.status, json.load(response)


def run_clients(port, send, requests):
    """Call `send(connection, request)` from concurrent clients, and return the results in order."""
    remaining, results = enumerate(requests), [None] * len(requests)

    def run_client(_):
        with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            for index, request in remaining:
                results[index] = send(connection, request)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(run_client, range(CLIENT_COUNT)))
    return results


def measure_call(server, function, *arguments):
    """Return the result, the wall-clock seconds, and this process's and `server`'s CPU seconds."""

    def read_clocks():
        return time.perf_counter(), time.process_time() + sum(server.cpu_times()[:2])

    start, result, end = read_clocks(), function(*arguments), read_clocks()
    return result, end[0] - start[0], end[1] - start[1]


def measure_latency(server, port, model_path, paths):
    model, connection = salnet.load(model_path), HTTPConnection("127.0.0.1", port)
    model(paths[:1]), post_image(connection, paths[0].read_bytes())
    samples = []
    for path in paths:  # interleaved, so that other load affects both alike
        _, *direct = measure_call(server, model, [path])
        (_, record), *served = measure_call(server, post_image, connection, path.read_bytes())
        samples.append((record["verdict"], *direct, *served))
    print_row("verdict", "images", "model ms", "HTTP ms", "latency ratio", "CPU ratio")
    for verdict in ["all", *Counter(sample[0] for sample in samples)]:
        selected = [times for name, *times in samples if verdict in ("all", name)]
        direct, direct_cpu, served, served_cpu = zip(*selected, strict=True)
        medians = [1000 * statistics.median(times) for times in (direct, served)]
        ratios = medians[1] / medians[0], sum(served_cpu) / sum(direct_cpu)
        print_row(verdict, len(selected), *medians, *ratios)


def measure_throughput(server, port, model_path, paths):
    with tempfile.TemporaryDirectory() as directory:
        command = ["predict", model_path, f"--csv={directory}/out.csv", str(paths[0])]
        _, *startup = measure_call(server, main, command)
        _, *total = measure_call(server, main, [*command, *map(str, paths)])
        rows = list(csv.DictReader(Path(directory, "out.csv").read_text("utf-8").splitlines()))[1:]
    seconds, cpu_seconds = (value - offset for value, offset in zip(total, startup, strict=True))
    contents = [path.read_bytes() for path in paths]
    results, served, served_cpu = measure_call(server, run_clients, port, post_image, contents)
    equal_count = sum(
        row.get("verdict") == record["verdict"] and row["predicted"] == record["predicted"]
        for row, (_, record) in zip(rows, results, strict=True)
    )
    print_row("predict images/s", "HTTP images/s", "throughput ratio", "by CPU", "same verdicts")
    rates = len(paths) / seconds, len(paths) / served
    print_row(*rates, seconds / served, cpu_seconds / served_cpu, f"{equal_count}/{len(paths)}")


def build_soak_requests(paths, count, rng):
    """Return (kind, body, expected status): a tenth are bad, and a twentieth disconnect."""
    images = []
    for side in [32, 64, 96, 128, 192] * 12 + [320] * 3 + [1200]:
        size = [round(side * rng.uniform(0.6, 1)) for _ in "xy"]
        image = Image.open(rng.choice(paths)).convert(rng.choice(["L", "RGB"])).resize(size)
        images.append(encode_image(image, rng.choice(["PNG", "JPEG", "TIFF", "WEBP"])))
    bomb = encode_image(Image.new("1", (20_000, 20_000)), "PNG")
    bad = [("bad", body, 400) for body in (b"", b"not an image", images[0][:100], bomb)]
    bad.append(("bad", bytes(MAX_MEGABYTES * 10**6 + 1), 413))
    weights = {"bad": 20, "abandon upload": 5, "abandon response": 5, "overlay": 2, "plain": 168}
    return [
        rng.choice(bad) if kind == "bad" else (kind, rng.choice(images), 200)
        for kind in rng.choices(list(weights), weights.values(), k=count)
    ]


def send_soak_request(connection, request):
    kind, body, expected_status = request
    if kind.startswith("abandon"):
        sent = body[:-9] if kind == "abandon upload" else body
        connection.request("POST", "/predict", sent, {"Content-Length": len(body)})
        connection.close()
        return kind
    status, record = post_image(connection, body, "?overlay=1&mask=1" * (kind == "overlay"))
    assert status == expected_status and (status == 200 or record["flagged"]), (status, record)
    return status


def run_soak(server, port, paths, count):
    requests, outcomes = build_soak_requests(paths, count, random.Random(0)), Counter()
    print_row("requests", "resident MB", "descriptors", "threads")
    for stage in range(SOAK_STAGES):
        outcomes.update(run_clients(port, send_soak_request, requests[stage::SOAK_STAGES]))
        megabytes = round(server.memory_info().rss / 1e6)
        print_row(outcomes.total(), megabytes, server.num_fds(), server.num_threads())
    time.sleep(1)  # for the last abandoned requests
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics")
    metrics = connection.getresponse().read().decode()
    print(
        dict(outcomes),
        *re.findall(r"(?m)^salnet_(?:queue|\w+_total|\w+_count).*", metrics),
        sep="\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["timings", "soak"])
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=64, help="of images, or of a soak's requests")
    arguments = parser.parse_args()
    paths = scan_directory(arguments.directory)[0]
    paths = random.Random(0).sample(paths, min(arguments.count, len(paths)))
    options = [f"--max-megabytes={MAX_MEGABYTES}"] if arguments.mode == "soak" else []
    with run_server(arguments.model, *options) as (server, port):
        if arguments.mode == "soak":
            run_soak(server, port, paths, arguments.count)
        else:
            measure_latency(server, port, arguments.model, paths[:32])
            measure_throughput(server, port, arguments.model, paths)
