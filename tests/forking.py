"""Test processes, forked from a server that has already made the slow imports (warm_up.py)."""

import multiprocessing
import os
import sys
import textwrap
from multiprocessing.connection import wait
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest

_TIMEOUT = 240


class Program:
    """Starts `target(*arguments)`, or the source `target` with `arguments` in `sys.argv`."""

    def __init__(self, target, *arguments, environment=None):
        if sys.platform != "linux":
            pytest.skip("needs fork")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["warm_up"])
        self._readers, writers = zip(*(context.Pipe(duplex=False) for _ in range(2)), strict=True)
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(environment or {})}
        self._process = context.Process(target=_run, args=(target, arguments, environment, writers))
        self._process.start()
        for writer in writers:
            writer.close()

    def finish(self):
        """Wait until the program and all its descendants have closed stdout and stderr."""
        outputs, open_readers = dict.fromkeys(self._readers, b""), list(self._readers)
        while open_readers:
            if not (ready := wait(open_readers, _TIMEOUT)):
                self._process.kill()
                pytest.fail(f"Timed out, with the output {list(outputs.values())}")
            for reader in ready:
                chunk = os.read(reader.fileno(), 1 << 16)
                outputs[reader] += chunk
                if not chunk:
                    open_readers.remove(reader)
        self._process.join()
        stdout, stderr = (output.decode() for output in outputs.values())
        return CompletedProcess([], self._process.exitcode, stdout, stderr)


def _run(target, arguments, environment, writers):
    for descriptor, writer in enumerate(writers, 1):
        os.dup2(writer.fileno(), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1) for descriptor in (1, 2))
    os.environ.update(environment)
    os.environ.pop("OMP_NUM_THREADS", None)  # so that the command divides the processors
    if callable(target):
        sys.exit(target(*arguments))
    sys.argv = ["salnet", *map(str, arguments)]
    exec("import os, sys, torch\n" + textwrap.dedent(target), {})


def run_command(arguments):
    """A `Program` target: run `salnet`, with the ranks that Lightning launches forked too."""
    from pytorch_lightning.strategies.launchers import subprocess_script

    from salnet.cli import main

    subprocess_script.subprocess = SimpleNamespace(Popen=_ForkedRank)
    sys.argv = ["salnet", *arguments]
    return main()


class _ForkedRank:
    """Stands in for the `Popen` with which Lightning reruns the command."""

    def __init__(self, command, env, cwd):
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(env,))
        self._process.start()
        self.pid, self.returncode = self._process.pid, None

    def _run(self, environment):
        os.environ.update(environment)
        sys.exit(run_command(sys.argv[1:]))

    def poll(self):
        self.returncode = self._process.exitcode

    def send_signal(self, signal_number):
        if self._process.is_alive():
            os.kill(self.pid, signal_number)
