"""`ugnn serve`."""

import logging
import os
import socket
import threading

import uvicorn

from launch.config import Config
from launch.errors import ConfigError
from launch.run import CONFIG
from launch.serving.app import application
from launch.serving.guard import is_loopback
from launch.serving.versions import Versions
from launch.settings import read_file
from partition.location import Location

log = logging.getLogger(__name__)

TOKEN = "UGNN_TOKEN"  # Not a key of the config, which runs save and `ps` shows.


def _output(config: Config) -> Location:
    if config.infer.output:
        return Location.of(config.infer.output)
    run = Location.of(config.path("run"))
    saved = read_file(run / CONFIG).get("infer", {}).get("output") if (run / CONFIG).exists() else None
    return Location.of(str(saved)) if saved else run / "embeddings"


def serve(config: Config) -> None:
    settings, token, stop = config.serve, os.environ.get(TOKEN, "").strip() or None, threading.Event()
    if token is None and not is_loopback(settings.host):
        raise ConfigError(f"serve.host={settings.host} is reachable from other machines; set {TOKEN} to a secret first")
    # The protocol is named, since asyncio turns off Nagle's algorithm only on sockets that say that they are TCP.
    with socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    ) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((settings.host, settings.port))
        except OSError as error:
            raise ConfigError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from error
        versions = Versions(_output(config), settings.metric)
        app = application(versions, settings, token)
        threading.Thread(target=versions.follow, args=(settings.poll, stop), daemon=True).start()
        listener.listen()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info(f"Serving version {versions.current.name} at http://{host}:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")).run([listener])
        stop.set()
