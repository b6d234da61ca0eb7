"""`ugnn serve`: finds the output, opens the port and runs the server."""

import gc
import logging
import os
import socket
import threading
from functools import partial

import torch
import uvicorn

from launch.config import Config
from launch.config.settings import read_file
from launch.errors import ConfigError
from launch.inference.output import choose_similarity
from launch.runs.folder import BEST, CONFIG
from launch.serving.app import build_app
from launch.serving.connections import TimedConnection
from launch.serving.guard import is_loopback
from launch.serving.live import open_live_service
from launch.serving.versions import Versions
from partition.files.location import Location

log = logging.getLogger(__name__)

TOKEN = "UGNN_TOKEN"  # Not a key of the config, which runs save and `ps` shows.
_SHUTDOWN_SECONDS = 5


def _find_output(run: Location, task: str | None) -> Location:
    """Returns where `ugnn infer` writes this run's embeddings if it is given no `infer.output`."""
    saved = read_file(run / CONFIG) if (run / CONFIG).exists() else {}
    output = saved.get("infer", {}).get("output")
    root = Location.of(str(output)) if output else run / "embeddings"
    return root / (task or next(iter(saved["tasks"]))) if saved.get("tasks") else root


def _read_similarity(run: Location) -> str:
    """Returns the similarity of the run behind an output of the first release, whose manifest does not name one."""
    saved = read_file(run / CONFIG) if (run / CONFIG).exists() and (run / BEST).exists() else {}
    return choose_similarity(saved.get("task", {}).get("decoder"))


def serve(config: Config) -> None:
    """Serves the output until the process is told to stop, and switches to each newer version of it."""
    settings = config.serve
    token = os.environ.get(TOKEN, "").strip() or None
    stop = threading.Event()
    is_ipv6 = ":" in settings.host
    if token is None and not is_loopback(settings.host):
        raise ConfigError(f"serve.host={settings.host} is reachable from other machines; set {TOKEN} to a secret first")
    # The protocol is named, since asyncio turns off Nagle's algorithm only on sockets that say that they are TCP.
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((settings.host, settings.port))
        except OSError as error:
            raise ConfigError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from error
        if config.infer.output:
            output = Location.of(config.infer.output)
        else:
            output = _find_output(Location.of(config.path("run")), config.infer.task)
        run = output.parent if config.run is None else Location.of(config.run)
        gc.freeze()  # A full collection would otherwise walk all of torch's objects, while every request waits.
        open_live = partial(open_live_service, config, output)
        versions = Versions(output, settings.metric, _read_similarity(run), config.verify is not False, open_live)
        torch.set_num_threads(config.threads or 1)  # From now on the model leaves the other cores to the lookups.
        app = build_app(versions, settings, token)
        threading.Thread(target=versions.follow, args=(settings.poll, stop), daemon=True).start()
        listener.listen()
        host = f"[{settings.host}]" if is_ipv6 else settings.host
        log.info(f"Serving version {versions.current.name} at http://{host}:{listener.getsockname()[1]}")
        options = uvicorn.Config(
            app,
            http=partial(TimedConnection, timeout=settings.timeout),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        uvicorn.Server(options).run([listener])
        stop.set()
