"""Block-coordinate descent as a Lightning module."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast, override

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from salnet.methods.svm.latent_svm import SaliencyLatentSVM, encode_one_vs_rest, list_bags
from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.settings import SolverSettings
from salnet.methods.svm.stochastic import create_solver
from salnet.methods.svm.store import CellStore, MemoryBudget
from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import SalnetError
from salnet.utils.settings import parse_settings, to_config

type Problems = dict[str, tuple[Problem, Hyperparameters]]  # by the head's name


class BlockCoordinateDescent(pl.LightningModule):
    """Trains a head on fixed cells. An epoch is one round: the w block, then the s_bar block.

    The loader yields `(cells [B, G, F], labels [B] or [B, K])`, optionally followed by `padding`
    [B, G]. Each block is solved on the whole epoch of all ranks, so the logged `objective` never
    rises. A validation loader adds `val_accuracy`.

    Args:
        heads: the head, which is trained in place.
        C: the weight of the loss terms.
        gamma: the penalty on a non-uniform generic map; infinity leaves the map unchanged.
        solver: see `SolverSettings`. The trainer's `max_epochs` replaces its `rounds`.

    Example:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> loader = DataLoader(TensorDataset(torch.randn(40, 9, 8), torch.arange(40) % 2), 16)
        >>> module = BlockCoordinateDescent(SaliencyLatentSVM(9, 8, 2, 0.1, True, "simplex"), C=0.1)
        >>> pl.Trainer(max_epochs=3, barebones=True).fit(module, loader)
        >>> module.objective["head"][-1] < module.objective["head"][0]
        True
    """

    def __init__(
        self,
        heads: SaliencyLatentSVM | Mapping[str, SaliencyLatentSVM],
        C: float = 1.0,
        gamma: float = math.inf,
        solver: SolverSettings | None = None,
    ) -> None:
        super().__init__()
        self._heads = dict(heads) if isinstance(heads, Mapping) else {"head": heads}
        if not all(isinstance(head, SaliencyLatentSVM) for head in self._heads.values()):
            raise SalnetError(f"heads must be a SaliencyLatentSVM, not {type(heads).__name__}.")
        self.automatic_optimization = False
        self.heads, self.C, self.gamma = nn.ModuleList(self._heads.values()), C, gamma
        config = to_config(solver or SolverSettings(), "solver")
        self.solver = create_solver(parse_settings(config, SolverSettings, "solver"))
        self.objective: dict[str, list[float]] = {name: [] for name in self._heads}  # by block
        self.problems: Problems = {}  # set by salnet's pipeline, in place of the loader's data
        self._batches: list[list[Tensor]] = []

    @override
    def forward(self, cells: Tensor, padding: Tensor | None = None) -> Tensor:
        return cast(Tensor, self.heads[0](cells, padding))

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _ClosureOptimizer(self.parameters(), {})

    @override
    def training_step(self, batch: list[Tensor]) -> None:
        if not self.problems:
            self._batches.append([tensor.detach().cpu() for tensor in batch])
        if self.trainer.is_last_batch:
            cast(_ClosureOptimizer, self.optimizers()).step(self._run_round)

    @override
    def validation_step(self, batch: list[Tensor]) -> None:
        cells, labels, *padding = batch
        scores = self(cells, *padding)
        targets = encode_one_vs_rest(labels, scores.shape[1])
        is_correct = targets.gather(1, scores.argmax(1, keepdim=True)) > 0
        self.log("val_accuracy", is_correct.float().mean(), sync_dist=True, batch_size=len(cells))

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["objective"] = self.objective

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.objective = checkpoint["objective"]

    def _run_round(self) -> None:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for name, (problem, params) in (self.problems or self._build_problem()).items():
                head, history = self._heads[name], self.objective[name]
                if self.problems and self.solver.has_converged(history, params):
                    continue
                start = Solution.from_head(head, problem.store.device)
                if not history:
                    history.append(float(problem.compute_objective(start, params).sum()))
                solution, values = self.solver.run_round(problem, start, params)
                solution.copy_to(head)
                for block, value in values.items():
                    history.append(float(value.sum()))
                    self.log(f"objective/{name}/{block}", history[-1], batch_size=1)
        total = sum(history[-1] for history in self.objective.values())
        self.log("objective", total, on_step=False, on_epoch=True, batch_size=1)

    def _build_problem(self) -> Problems:
        ((name, head),) = self._heads.items()
        is_distributed = self.trainer.world_size > 1
        distributed = DistributedContext(torch.distributed.group.WORLD if is_distributed else None)
        labels = [encode_one_vs_rest(batch[1], head.num_classes) for batch in self._batches]
        targets = distributed.all_gather_rows(labels).to(self.device)
        if len(distributed.shard(range(len(targets)))) != sum(map(len, labels)):
            raise SalnetError("Every rank must load as many images, as a DistributedSampler does.")
        shape = len(targets), head.num_cells, head.num_features
        store = CellStore(shape, head.shared_weights, MemoryBudget(self.device), distributed)
        while self._batches:
            cells, _, *padding = self._batches.pop(0)
            head(*[tensor[:0].to(self.device) for tensor in (cells, *padding)])  # checks the shapes
            store.extend(list_bags(cells, *padding))
        lam_scales = store.sizes / head.num_cells if head.multiple_instance else None
        problem = Problem(store, targets, targets.abs(), head.constraint, lam_scales=lam_scales)
        params = Hyperparameters(
            self.C, head.lam, math.inf if head.multiple_instance else self.gamma
        )
        if not self.objective[name]:  # start from the linear SVM, unless the head is already better
            current = Solution.from_head(head, self.device)
            linear = self.solver.solve_linear(problem, params)
            evaluate = partial(problem.compute_objective, params=params)
            linear.where(evaluate(linear) < evaluate(current), current).copy_to(head)
        return {name: (problem, params)}


class _ClosureOptimizer(torch.optim.Optimizer):
    """The solver updates the parameters. Lightning counts steps, and checkpoints, through this."""

    @override
    def step(self, closure: Callable[[], None]) -> None:  # type: ignore[override]
        closure()
