"""`BlockCoordinateDescent` under the user's trainer, and under the default one."""

import logging
import os
import random
import signal
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import pytorch_lightning as pl
import torch
from helpers import have_equal_tensors, read_rows, run_python
from planting import plant_classes
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

import salnet

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
FIXED = {"C": 0.01, "lam": 0.01, "gamma": 1}


def build_loader(count, batch_size, seed=0):
    torch.manual_seed(seed)
    cells, labels = plant_classes(count, range(9), 8, 9, 6)
    return DataLoader(TensorDataset(6**0.5 * cells, labels), batch_size)


def build_module(lam=0.05, constraint="simplex", **options):
    torch.manual_seed(0)
    head = salnet.SaliencyLatentSVM(9, 6, 3, lam, True, constraint, **options)
    return salnet.BlockCoordinateDescent(head)


def build_trainer(epochs, **options):
    defaults = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = defaults | {"enable_checkpointing": "callbacks" in options} | options
    return pl.Trainer(accelerator="cpu", max_epochs=epochs, **options)


def test_fit_reports_rounds_to_callbacks_and_loggers(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val_accuracy", mode="max")
    stop, logger = EarlyStopping("objective", min_delta=1e9, patience=2), CSVLogger(tmp_path)
    trainer = build_trainer(50, callbacks=[best, stop], logger=logger)
    trainer.fit(build_module(), build_loader(90, 32), build_loader(60, 32, 1))
    rows = read_rows(f"{logger.log_dir}/metrics.csv")
    objective = [float(row["objective"]) for row in rows if row["objective"]]
    assert len(objective) == 3
    assert objective == sorted(objective, reverse=True)
    assert best.best_model_score > 0.9


def test_checkpoint_restores_form_and_resumes_with_any_batch_size(tmp_path):
    expected, resumed, last = build_module(), build_module(7, "none"), ModelCheckpoint(tmp_path)
    build_trainer(3).fit(expected, build_loader(90, 90))
    build_trainer(1, callbacks=[last]).fit(build_module(), build_loader(90, 7))
    build_trainer(3).fit(resumed, build_loader(90, 32), ckpt_path=last.best_model_path)
    assert have_equal_tensors(expected, resumed)
    assert expected.objective == resumed.objective


def test_fit_on_padded_bags_minimizes_head_loss():
    cells, labels = build_loader(30, 30).dataset.tensors
    padding = torch.arange(9) >= torch.randint(2, 10, (30, 1))
    module = build_module(multiple_instance=True)
    loader = DataLoader(TensorDataset(cells, labels, padding), 8)
    build_trainer(2).fit(module, loader)
    loss = module.heads[0].loss(module(cells, padding), labels)
    continued = salnet.BlockCoordinateDescent(module.heads[0])
    build_trainer(1).fit(continued, loader)
    assert loss.item() == pytest.approx(continued.objective["head"][0], rel=1e-3)


def test_fit_on_two_ranks_equals_one(tmp_path):
    """Lightning refuses to fork from a fork of a process that has queried CUDA."""
    source = f"""
        import sys, torch
        sys.path = {sys.path!r}
        from test_lightning import build_loader, build_module, build_trainer
        torch.cuda._is_in_bad_fork = lambda: False  # the fork server has counted the GPUs
        module = build_module()
        build_trainer(2, devices=2, strategy="ddp_fork").fit(module, build_loader(90, 16))
        torch.save(module.state_dict(), sys.argv[1])
    """
    result = run_python("-c", textwrap.dedent(source), tmp_path / "two.pt")
    assert result.returncode == 0, result.stderr
    one, two, cells = build_module(), build_module(), build_loader(30, 30, 1).dataset.tensors[0]
    build_trainer(2).fit(one, build_loader(90, 16))
    two.load_state_dict(torch.load(tmp_path / "two.pt"))
    torch.testing.assert_close(two(cells), one(cells), atol=0.02, rtol=0)


def get_host_state():
    return (
        dict(os.environ),
        list(warnings.filters),
        [signal.getsignal(number) for number in signal.valid_signals()],
        random.getstate(),
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.distributed.is_initialized(),
        sorted(os.listdir()),
    )


@pytest.mark.parametrize(
    "environment",
    [
        {"PL_GLOBAL_SEED": "3"},
        {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "1", "SLURM_JOB_ID": "7"},
        {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"},
    ],
)
def test_default_trainer_leaves_host_unchanged(environment, tmp_path, monkeypatch, capfd, caplog):
    data = plant_classes(30, range(16), 6)
    expected = salnet.fit_head(*data, **FIXED)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "handlers", [caplog.handler])
    (tmp_path / "hpc_ckpt_1.ckpt").touch()  # the host's, from which Lightning would resume
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        state = get_host_state()
        head = salnet.fit_head(*data, **FIXED)
        assert get_host_state() == state
    assert have_equal_tensors(head, expected)
    assert (caught, caplog.records, tuple(capfd.readouterr())) == ([], [], ("", ""))


def list_lightning_filters():
    return [entry for entry in warnings.filters if "lightning" in str(entry)]


def test_default_trainer_runs_in_concurrent_threads():
    data = plant_classes(30, range(16), 6)
    expected, filters = salnet.fit_head(*data, **FIXED), list_lightning_filters()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(salnet.fit_head, *data, **FIXED) for _ in range(2)]
    assert all(have_equal_tensors(future.result(), expected) for future in futures)
    assert list_lightning_filters() == filters


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_default_trainer_passes_signal_to_host(name, monkeypatch):
    number, received = signal.Signals[name], []
    handler = signal.default_int_handler if name == "SIGINT" else lambda *_: received.append(name)
    monkeypatch.setattr(
        salnet.BlockCoordinateDescent, "on_train_epoch_start", lambda _: signal.raise_signal(number)
    )
    previous = signal.signal(number, handler)
    try:
        salnet.fit_head(*plant_classes(30, range(16), 6), **FIXED)
    except KeyboardInterrupt:
        received.append(name)
    finally:
        assert signal.signal(number, previous) is handler
    assert name in received
