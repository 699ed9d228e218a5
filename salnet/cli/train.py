"""`salnet train`: one run, or a --multirun sweep that resumes where it stopped."""

import itertools
from argparse import Namespace
from pathlib import Path

import msgspec
import yaml
from msgspec.structs import replace

from salnet.cli.cluster import Cluster
from salnet.cli.config import RunSettings, expand_sweep, read_settings
from salnet.cli.run import Run
from salnet.cli.run_directory import RunDirectory
from salnet.features.registry import build_extractor
from salnet.methods.registry import resolve_settings
from salnet.utils.distributed import DistributedContext
from salnet.utils.errors import SalnetError
from salnet.utils.files import write_atomically
from salnet.utils.progress import console
from salnet.utils.storage import compute_key


def main(arguments: Namespace) -> None:
    """Run `salnet train`."""
    overrides = expand_sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    runs = [read_settings(run_overrides) for run_overrides in overrides]
    if arguments.show:
        print(yaml.safe_dump_all(msgspec.to_builtins(runs), sort_keys=False, allow_unicode=True))
    elif arguments.multirun:
        for settings in runs:  # fail before the first run
            for key in ("accelerator", "devices", "num_nodes"):
                if settings.trainer.get(key) != runs[0].trainer.get(key):
                    raise SalnetError(f"A sweep cannot vary trainer.{key}. Use a shell loop.")
            build_extractor(resolve_settings(settings.model, settings.features)[1])
            cluster = Cluster(settings.trainer)
        cluster.launch(lambda: _run_sweep(runs, overrides))
    else:
        Cluster(runs[0].trainer).launch(lambda: Run(runs[0], overrides[0]).execute())


def _run_sweep(runs: list[RunSettings], overrides: list[list[str]]) -> None:
    distributed = DistributedContext.from_default_group()
    counter_path, finished_count = distributed.compute_on_rank_zero(lambda: _open_sweep(runs))
    common = set(overrides[0]).intersection(*overrides)
    for index in range(finished_count, len(runs)):
        console.print(f"Run {index}:", *(item for item in overrides[index] if item not in common))
        # The interrupted run may have been saved, but not yet counted.
        overwrite = runs[index].overwrite or index == finished_count
        output = str(counter_path.with_name(str(index)))
        Run(replace(runs[index], output=output, overwrite=overwrite), overrides[index]).execute()
        if distributed.rank == 0:
            write_atomically(counter_path, str(index + 1))
    if distributed.rank == 0:
        counter_path.unlink()


def _open_sweep(runs: list[RunSettings]) -> tuple[Path, int]:
    """Return the file that counts finished runs until the sweep ends, and its count."""
    key = compute_key([(s.dataset, s.features, s.model, s.decision, s.seed, s.refit) for s in runs])
    name, prefix = f".unfinished-{key}", f"runs/sweep-{key[:4]}"
    paths = (Path(f"{prefix}-{index}" if index > 1 else prefix) for index in itertools.count(1))
    output = runs[0].output or next(p for p in paths if (p / name).exists() or not p.exists())
    counter_path = Path(output, name).expanduser()
    if not counter_path.exists():
        for index, settings in enumerate(runs):
            RunDirectory(counter_path.with_name(str(index)), settings.overwrite)
        for other_counter in counter_path.parent.glob(".unfinished-*"):  # its runs will be replaced
            other_counter.unlink()
        write_atomically(counter_path, "0")
    return counter_path, int(counter_path.read_text())
