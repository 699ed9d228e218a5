"""`MemoryBank` against brute force in double precision."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from salnet.neighbors.memory_bank import MemoryBank

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def draw_points(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # integer and float products
@pytest.mark.parametrize(("size", "dimensions"), [(2, 3), (77, 40), (300, 129)])
def test_compute_distances_matches_brute_force(device, dtype, size, dimensions):
    cells = (draw_points(2, 350, dimensions) + 3).to(device, dtype)
    points = (draw_points(size, dimensions, seed=1) + 3).to(cells)
    cells[0, 0], groups = points[-1], torch.arange(size, device=device) % 2
    bank = MemoryBank(torch.eye(dimensions).to(cells), points, groups)
    pairwise = torch.cdist(cells.double(), points.double()).to(dtype)
    for group, expected in [(None, pairwise), (1, pairwise[..., ::2])]:
        distances = bank.compute_distances(cells, exclude_group=group)
        torch.testing.assert_close(distances, expected.amin(2), atol=0.01, rtol=0)


def test_compute_distances_passes_gradients():
    cells = torch.tensor([[3.0, 4.0]], requires_grad=True)
    bank = MemoryBank(torch.eye(2), torch.tensor([[0.0, 0.0], [20.0, 0.0]]))
    bank.compute_distances(cells).sum().backward()
    torch.testing.assert_close(cells.grad, torch.tensor([[0.6, 0.8]]))


def test_compute_distances_with_every_point_excluded():
    points = draw_points(9, 4)
    bank = MemoryBank(torch.eye(4), points, torch.zeros(9, dtype=torch.int64))
    distances = bank.compute_distances(points, exclude_group=0)
    assert distances.isfinite().all()
    assert distances.min() > 10 * points.norm(dim=1).max()


def test_project_preserves_distances():
    cells = draw_points(30, 400)
    points = MemoryBank.from_random_projection(400, 128).project(cells)
    assert points.shape == (30, 128)
    assert (torch.pdist(points) / torch.pdist(cells) - 1).abs().max() < 0.25


@pytest.mark.parametrize("batch_size", [50, 9000])  # the larger is subsampled on the way
def test_add_keeps_one_point_of_each_cluster(batch_size):
    centers = 100 * torch.eye(6)
    batches = [(centers[0] + draw_points(1, 6), torch.tensor(0))]
    batches += [(centers[i] + draw_points(batch_size, 6), torch.tensor(i)) for i in range(1, 6)]
    bank = MemoryBank.from_random_projection(6, 8).add(iter(batches), capacity=6)
    assert sorted(bank.groups.tolist()) == list(range(6))
    assert torch.equal(bank.points.argmax(1), bank.groups)


def test_add_under_capacity_keeps_every_point():
    points = draw_points(5, 3)
    bank = MemoryBank(torch.eye(3), points[:2]).add([(points[2:], torch.arange(3))], capacity=9)
    assert torch.equal(bank.points, points)
    assert bank.groups.tolist() == [-1, -1, 0, 1, 2]


@given(st.integers(0, 99), st.integers(1, 300))
def test_add_keeps_every_outlier(seed, batch_size):
    points = 0.01 * draw_points(300, 4, seed=seed)
    outliers = torch.randperm(300, generator=torch.Generator().manual_seed(seed))[:4]
    points[outliers] += torch.eye(4)
    batches = zip(points.split(batch_size), torch.arange(300).split(batch_size), strict=True)
    bank = MemoryBank.from_random_projection(4, 4).add(batches, capacity=8)
    assert len(bank.points) == 8
    assert set(outliers.tolist()) <= set(bank.groups.tolist())


def test_add_releases_earlier_batches():
    references = []

    def generate_batches():
        for seed in range(30):
            references.append(weakref.ref(points := draw_points(5000, 2, seed=seed)))
            assert sum(reference() is not None for reference in references) < 10
            yield points, torch.tensor(seed)

    assert len(MemoryBank.from_random_projection(2, 2).add(generate_batches(), 4).points) == 4
