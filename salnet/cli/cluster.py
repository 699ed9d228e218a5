"""Selecting devices, launching ranks and building trainers, through Lightning."""

import logging
import os
import re
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytorch_lightning as pl
import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from salnet.utils.devices import select_device
from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import SalnetError
from salnet.utils.process import count_rank_processors, get_local_rank
from salnet.utils.progress import console, error_console

_LOGGERS = {"csv": CSVLogger, "tensorboard": TensorBoardLogger}
# These would truncate a round, change the solver's arithmetic, or launch ranks another way.
_IGNORED_OPTIONS = re.compile(
    r"(max|min)_(epochs|steps|time)|limit_train_batches|overfit_batches|fast_dev_run"
    r"|precision|strategy"
)
_DEFAULT_OPTIONS: dict[str, Any] = {
    "max_epochs": 1,
    "log_every_n_steps": 1,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}
# Local rank 0 sets these environment variables for the ranks that Lightning launches.
_PARENT_PID, _ACCELERATOR = "SALNET_PARENT_PID", "SALNET_ACCELERATOR"


class Cluster:
    """The `trainer.*` keys `options`, with this rank's `device` and the `warnings` to print."""

    def __init__(self, options: dict[str, Any]) -> None:
        for name in ("pytorch_lightning", "lightning_fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
            warnings.filterwarnings("ignore", module=name)
        logging.getLogger("lightning_fabric.strategies.launchers").setLevel("INFO")  # dead ranks
        self._options = {k: v for k, v in options.items() if not _IGNORED_OPTIONS.fullmatch(k)}
        self.warnings = [
            f"Ignoring trainer.{key}: salnet sets the strategy, precision and length of training."
            for key in options
            if key not in self._options
        ]
        self._logger = self._options.pop("logger", None)
        if self._options.get("accelerator", "auto") in ("auto", "gpu", "cuda", "mps"):
            self._select_accelerator(self._options.get("accelerator", "auto"))
        self._strategy = self.create_trainer().strategy
        self.device = self._strategy.root_device

    def _select_accelerator(self, requested: str) -> None:
        devices = str(self._options.get("devices"))  # a count, or a list of GPU indices
        listed = [int(i) for i in re.findall(r"\d+", devices)] if re.search("[,[]", devices) else []
        indices = listed or range(max(1, torch.cuda.device_count()))
        gpu_index = indices[get_local_rank() % len(indices)]  # the probe allocates memory there
        name = os.environ.get(_ACCELERATOR, requested).replace("cuda", "gpu")
        try:
            device, fallback_reason = select_device(name, gpu_index, training=True)
        except SalnetError as error:
            raise SalnetError(f"trainer.accelerator={requested}: {error}") from error
        self.warnings += [fallback_reason] if fallback_reason else []
        self._options["accelerator"] = device.type
        if device.type == "cpu" and (listed or devices == "-1"):
            self._options["devices"] = len(listed) or 1

    def create_trainer(self, log_directory: Path = Path(), **changes: object) -> pl.Trainer:
        """Return a `Trainer` that logs under `log_directory`. `changes` override the options."""
        options = {"logger": self._create_logger(log_directory), **self._options, **changes}
        try:
            return pl.Trainer(**_DEFAULT_OPTIONS | options)
        except (MisconfigurationException, TypeError, ValueError, RuntimeError) as error:
            if "--ntasks" in str(error):
                raise SalnetError(
                    "Submit SLURM jobs with --nodes=M --ntasks-per-node=N in place of --ntasks, "
                    "for trainer.num_nodes=M trainer.devices=N."
                ) from None
            keys = " ".join(f"trainer.{key}={value}" for key, value in self._options.items())
            raise SalnetError(f"{keys}: {error}") from error

    def _create_logger(self, directory: Path) -> object:
        try:
            if isinstance(self._logger, dict):
                return instantiate(self._logger)
            return bool(self._logger) and _LOGGERS[str(self._logger)](directory, name="logs")
        except InstantiationException as error:
            raise SalnetError(f"trainer.logger: {' '.join(str(error).splitlines()[:2])}") from error
        except KeyError:
            expected = "csv, tensorboard or {_target_:CLASS,...}"
            raise SalnetError(f"trainer.logger={self._logger}: expected {expected}.") from None

    def launch(self, function: Callable[[], None]) -> None:
        """Launch or join the other ranks, and call `function` on each."""
        strategy = self._strategy
        if not isinstance(strategy, DDPStrategy):
            return _call_until_sigterm(function)
        environment, rank_count = strategy.cluster_environment, strategy.num_processes
        assert environment and strategy.launcher
        try:
            environment.validate_settings(rank_count, strategy.num_nodes)
        except ValueError as error:
            raise SalnetError(f"trainer.devices and trainer.num_nodes: {error}") from error
        if "OMP_NUM_THREADS" not in os.environ:  # Lightning would divide a SLURM task's processors
            is_slurm_task = isinstance(environment, SLURMEnvironment)
            torch.set_num_threads(count_rank_processors(1 if is_slurm_task else rank_count))
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        if not environment.creates_processes_externally:
            os.environ |= {_PARENT_PID: str(os.getpid()), _ACCELERATOR: self.device.type}
        elif _PARENT_PID in os.environ:
            threading.Thread(target=_exit_with_parent, daemon=True).start()
        other_children = psutil.Process().children()
        strategy.launcher.launch(self._run_rank, function, other_children)
        return None

    def _run_rank(self, function: Callable[[], None], other_children: list[psutil.Process]) -> None:
        ranks = [child for child in psutil.Process().children() if child not in other_children]
        try:
            self._strategy.setup_environment()
            distributed = DistributedContext.from_default_group()
            console.quiet = error_console.quiet = distributed.rank > 0
            _call_until_sigterm(function)
            distributed.all_gather([])  # a barrier, so that no rank's exit looks like a failure
            torch.distributed.destroy_process_group()
            _, ranks = psutil.wait_procs(ranks, timeout=30)
        finally:
            for process in ranks:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(ranks)


def _call_until_sigterm(function: Callable[[], None]) -> None:
    try:
        function()
    except SIGTERMException:  # Lightning would exit with status 0, and no model
        raise SalnetError("Stopped by SIGTERM. Run the same command to resume.") from None


def _exit_with_parent() -> None:
    """A parent that receives SIGKILL cannot stop its ranks, so each polls it."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(int(os.environ[_PARENT_PID]))
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
