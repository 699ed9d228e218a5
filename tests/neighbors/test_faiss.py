"""k-means and the index, in this process and in the worker that macOS and Windows use."""

import os
import pickle
import subprocess
import sys
import time

import psutil
import pytest
import torch
from threadpoolctl import threadpool_limits

from salnet.neighbors import faiss_process
from salnet.neighbors.index import Index, build_inverted_lists
from salnet.neighbors.kmeans import run_kmeans

CPU = torch.device("cpu")
POINTS = torch.randint(-99, 99, (300, 16), generator=torch.Generator().manual_seed(0)).float()
VECTORS = POINTS.to(torch.int8)
LISTS = (POINTS[:4], torch.cdist(POINTS, POINTS[:4]).argmin(1))
ONE_LIST = (POINTS[:1], torch.zeros(300))
needs_faiss_in_process = pytest.mark.skipif(faiss_process.USE_WORKER, reason="imports faiss")


@pytest.fixture(params=sorted({faiss_process.USE_WORKER, True}), ids="worker={}".format)
def backend(request, monkeypatch):
    monkeypatch.setattr(faiss_process, "USE_WORKER", request.param)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("lists", [ONE_LIST, LISTS], ids=["flat", "inverted"])
def test_search_matches_brute_force(backend, lists):
    queries = VECTORS[:7] + 1
    expected = (queries.float()[:, None] - POINTS).square().sum(2).topk(3, 1, largest=False)
    torch.testing.assert_close(Index(VECTORS, *lists, 4).search(queries, 3), tuple(expected))


def test_build_inverted_lists_assigns_the_nearest_centroid():
    assert build_inverted_lists(VECTORS, POINTS[:4])[1].tolist() == LISTS[1].tolist()


def test_run_kmeans_recovers_cluster_means(backend):
    points = torch.tensor([[0.0], [2.0], [100.0], [104.0]])
    assert sorted(run_kmeans(points, 2, 0, CPU).flatten().tolist()) == [1, 102]


def test_run_kmeans_with_too_few_points(backend):
    with pytest.raises(RuntimeError, match="training points"):
        run_kmeans(POINTS[:2], 5, 0, CPU)


def test_run_kmeans_depends_only_on_the_seed(monkeypatch):
    points = torch.randn(6000, 32)
    expected = run_kmeans(points, 40, 3, CPU, spherical=True)
    torch.testing.assert_close(expected.norm(dim=1), torch.ones(40))
    assert not torch.equal(run_kmeans(points, 40, 4, CPU, spherical=True), expected)
    for thread_count, use_worker in [(1, faiss_process.USE_WORKER), (3, True)]:
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        monkeypatch.setattr(faiss_process, "USE_WORKER", use_worker)
        assert torch.equal(run_kmeans(points, 40, 3, CPU, spherical=True), expected)


def test_search_after_keyboard_interrupt(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(faiss_process, "USE_WORKER", True)
    initial_children, index = set(psutil.Process().children()), Index(VECTORS, *ONE_LIST, 1)
    index.search(VECTORS[:1], 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "load", interrupt)
        index.search(VECTORS[1:2], 1)
    assert index.search(VECTORS[2:3], 1)[1].item() == 2
    del index
    assert set(psutil.Process().children()) <= initial_children


def test_open_faiss_worker_has_no_torch_and_exits_with_its_parent(tmp_path):
    (tmp_path / "user.py").write_text(
        "import sys, psutil, torch\n"
        "from salnet.neighbors import faiss_process\n"
        "faiss_process.USE_WORKER = True\n"
        "worker = faiss_process.open_faiss()\n"
        "worker.call(1, 'run_kmeans', torch.eye(4).numpy(), 2, 0, False, None)\n"
        "print('faiss' in sys.modules, *(p.pid for p in psutil.Process().children()), flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "user.py"], **pipes) as parent:
        has_faiss, pid = parent.stdout.readline().split()
        worker = psutil.Process(int(pid))
        if sys.platform == "linux":
            assert not any("libtorch" in region.path for region in worker.memory_maps())
        parent.kill()
    assert has_faiss == b"False"
    deadline = time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_running(worker)


@needs_faiss_in_process
def test_run_kmeans_restores_host_threads_and_environment(monkeypatch):
    environment = dict(os.environ)
    faiss_process.open_faiss()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with threadpool_limits(3, "openmp"):
        run_kmeans(POINTS, 5, 0, CPU)
        assert sys.modules["faiss"].omp_get_max_threads() == 3
    assert os.environ == environment


@pytest.mark.skipif(torch.cuda.is_available(), reason="faiss may have a GPU")
def test_get_faiss_warning_after_cpu_fallback():
    gpu = torch.device("cuda")
    assert faiss_process.get_faiss_warning(gpu) is None
    run_kmeans(POINTS, 5, 0, gpu)
    assert "ran on the CPU" in faiss_process.get_faiss_warning(gpu)
    assert faiss_process.get_faiss_warning(CPU) is None
