"""The life of `cag serve`: listen, start, announce, and stop on a signal."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import uvloop

from cagserver import logs
from cagserver.api.client import local_url
from cagserver.api.http.server import HttpServer, listen
from cagserver.app.service import Service
from cagserver.cli.output import complain
from cagserver.cli.welcome import show_progress, show_welcome
from cagserver.errors import CagError
from cagserver.settings import Settings

log = logging.getLogger(__name__)


def run(read_settings: Callable[[], Settings]) -> NoReturn:
    service = Service(read_settings)
    logs.configure(service.settings.log_format)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    port = listen(service)
    loop = uvloop.new_event_loop()
    # Reloads and background tasks hold threads for long, and would fill the default pool.
    loop.set_default_executor(ThreadPoolExecutor(32))
    code = 1
    try:
        loop.run_until_complete(_serve(service, port))
        code = 0
    except CagError as error:
        complain(str(error))
    except Exception:
        log.exception("The server failed.")
    sys.stdout.flush()
    sys.stderr.flush()
    # All is closed. A thread may still be inside a download or a load, which cannot be stopped.
    os._exit(code)


async def _serve(service: Service, port: socket.socket) -> None:
    url = local_url(service.settings.host, port.getsockname()[1])
    http = HttpServer(service)
    serving = asyncio.create_task(http.serve([port]))
    starting = asyncio.create_task(_start(service, url))

    def stop() -> None:
        http.force_exit = http.should_exit  # a second signal does not wait for running answers
        http.should_exit = True
        if not starting.cancelling():
            starting.cancel()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop)
    service.state.remember("address", url)
    try:
        await asyncio.wait([starting])
        if not starting.cancelled():
            starting.result()
        await serving
    finally:
        service.state.remember("address", None)
        await service.close()


async def _start(service: Service, url: str) -> None:
    # Imports make a million objects that stay, and collecting among them is a seventh of a start.
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    async with show_progress(service.progress):
        await service.start()
    gc.set_threshold(*usual)
    show_welcome(service, url)
