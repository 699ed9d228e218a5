"""faiss's k-means on tensors."""

import torch
from torch import Tensor

from salnet.neighbors.faiss_process import open_faiss, select_faiss_gpu


def run_kmeans(
    points: Tensor, count: int, seed: int, device: torch.device, spherical: bool = False
) -> Tensor:
    """Cluster `points` [n >= count, F] on `device`, and return CPU centroids [count, F]."""
    arguments = points.float().numpy(force=True), count, seed, spherical, select_faiss_gpu(device)
    return torch.from_numpy(open_faiss().call(torch.get_num_threads(), "run_kmeans", *arguments))
