"""Running `BlockCoordinateDescent` under the runtime's Lightning trainer, or a silent default."""

import logging
import re
import signal
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint

from salnet.methods.svm.lightning import BlockCoordinateDescent
from salnet.utils.runtime import Runtime

_WARNING_FILTER = ("ignore", None, Warning, re.compile(r".*lightning"), 0)
_LOGGERS = ("pytorch_lightning.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")
_lock = threading.Lock()  # Lightning patches DataLoader while it fits, which is not thread-safe


def run_rounds(module: BlockCoordinateDescent, runtime: Runtime, directory: Path | None) -> None:
    """Train `module` on its `problems`, resuming from a checkpoint in `directory` if it has one."""
    callbacks: list[pl.Callback] = []
    checkpoint = None
    if directory:
        callbacks.append(ModelCheckpoint(directory, "rounds", enable_version_counter=False))
        # A killed run may have truncated the file, and another node may not see it.
        is_intact = runtime.distributed.all_gather([zipfile.is_zipfile(directory / "rounds.ckpt")])
        checkpoint = directory / "rounds.ckpt" if all(is_intact) else None
    create_trainer = runtime.create_trainer
    with torch.enable_grad(), ExitStack() as stack:  # Lightning would leave gradients enabled
        if create_trainer is None:
            stack.enter_context(_isolate_lightning())
            create_trainer = partial(_create_silent_trainer, runtime.cache_directory)
        rounds, is_saving = module.solver.settings.rounds, directory is not None
        trainer = create_trainer(
            max_epochs=rounds, enable_checkpointing=is_saving, callbacks=callbacks
        )
        trainer.fit(module, range(1), ckpt_path=checkpoint)


def _create_silent_trainer(
    cache_directory: Path, max_epochs: int, enable_checkpointing: bool, callbacks: list[pl.Callback]
) -> pl.Trainer:
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        # Restore the host's handler, since Lightning's turns the signal into a successful exit.
        restorer = LambdaCallback(on_train_start=lambda *_: signal.signal(signal.SIGTERM, handler))
        callbacks = [*callbacks, restorer]
    return pl.Trainer(
        accelerator="cpu",  # the solver computes on the cells' device
        devices=1,  # and communicates through its own process group
        plugins=[LightningEnvironment()],  # ignores the host's SLURM or torchrun job
        default_root_dir=cache_directory / "lightning",  # holds no checkpoint of the host's
        max_epochs=max_epochs,
        enable_checkpointing=enable_checkpointing,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@contextmanager
def _isolate_lightning() -> Iterator[None]:
    """Silence Lightning's warnings and this thread's messages, and let Ctrl-C propagate."""
    thread_id = threading.get_ident()

    def is_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    with _lock, ExitStack() as stack:
        # Unlike catch_warnings, this keeps the filters that other threads add meanwhile.
        filters = cast(list[object], warnings.filters)
        filters.insert(0, _WARNING_FILTER)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_other_thread)
            stack.callback(logger.removeFilter, is_other_thread)
        try:
            yield
        except SystemExit as error:  # which is how Lightning answers Ctrl-C
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
        finally:
            if _WARNING_FILTER in filters:
                filters.remove(_WARNING_FILTER)
