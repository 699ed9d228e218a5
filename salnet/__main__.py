"""`python -m salnet`."""

from salnet.cli import run_process

run_process()
