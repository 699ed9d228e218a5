"""`salnet serve`: the listening socket, the token and the server's lifetime."""

import codecs
import os
import signal
import socket
from argparse import Namespace
from ipaddress import ip_address
from pathlib import Path

import safetensors

from salnet.cli.predict import load_predictor
from salnet.model.serialization import FILE_NAME
from salnet.utils.errors import SalnetError
from salnet.utils.progress import console

_LIMITS = "queue_size", "max_megabytes", "max_megapixels", "upload_timeout"
_DRIFT_WINDOW = 200
_KEEP_ALIVE_SECONDS = 130  # above clients' idle timeouts, or they would reuse a closed connection
_SHUTDOWN_SECONDS = 300  # bounds the wait for a client that never reads its response


def main(arguments: Namespace) -> None:
    """Run `salnet serve` until a signal, and then finish the accepted requests."""
    try:
        import uvicorn

        from salnet.serving.app import ServerSettings, create_app
    except ModuleNotFoundError as error:
        raise SalnetError(
            f"salnet serve needs the serve extra ({error}). Run pip install '.[serve]' in salnet's "
            "checkout, or './cpu[serve]' for the CPU-only install."
        ) from None

    token = _read_token(arguments.token_file)
    with _listen(arguments.host, arguments.port, token) as listener:
        predictor = load_predictor(arguments, _DRIFT_WINDOW, explains=True, top=1)
        path = arguments.model / FILE_NAME if arguments.model.is_dir() else arguments.model
        with safetensors.safe_open(path, "pt") as file:
            checksum = file.metadata()["checksum"]
        limits = {name: getattr(arguments, name) for name in _LIMITS}
        config = uvicorn.Config(
            create_app(predictor, ServerSettings(checksum, token, **limits)),
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again when it is done
        console.print(f"Serving {path} on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([listener])


def _read_token(path: Path | None) -> bytes:
    if path is None:
        return os.fsencode(os.getenv("SALNET_TOKEN", "")).strip()
    if not (token := path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()):
        raise SalnetError(f"--token-file {path} is empty.")
    return token


def _listen(host: str, port: int, token: bytes) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = host if ":" in host else socket.gethostbyname(host)
        if not token and not ip_address(address).is_loopback:
            raise SalnetError(
                f"--host {host} is reachable from other machines, so it requires a token. Set "
                "SALNET_TOKEN, or give --token-file."
            )
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise SalnetError(f"Cannot listen on --host {host} --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
