"""The daemon as a web application, and its server."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from ipaddress import ip_address
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from hwparams.products import AMD_PRODUCTS
from logs.database import DamagedLogError, LogDiskError, LogError
from logs.jobs import QueueFullError
from tuner.daemon import metrics, views
from tuner.daemon.guard import PAGE_FOLDER, Guard
from tuner.daemon.history_routes import history_routes
from tuner.daemon.job_routes import job_routes
from tuner.daemon.run_routes import run_routes
from tuner.daemon.service import NotFoundError, Service, Settings, start_service
from tuner.daemon.sharing import SharedReads
from tuner.errors import GfxtuneError, InputError
from tuner.workers import ClosedError

_STATUSES: dict[type[Exception], int] = {
    NotFoundError: 404,
    InputError: 400,
    RequestValidationError: 422,
    RecursionError: 400,
    OSError: 507,
    LogDiskError: 507,
    GfxtuneError: 409,
    DamagedLogError: 409,
    QueueFullError: 429,
    LogError: 503,
    ClosedError: 503,
}
"""The first that fits. Clients wait out a 503, so it is not for what will not pass by itself."""
GRACE_S = 5


def _refusal(service: Service, request: Request, error: Exception) -> JSONResponse:
    """Always `{"detail": text}`."""
    status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    detail = str(error)
    if isinstance(error, QueueFullError):
        detail = "the queue is full"
    elif isinstance(error, RecursionError):
        detail = "what was sent is nested too deeply"
    elif status == 507:
        detail = f"the daemon's disk: {getattr(error, 'strerror', None) or error}"
    elif isinstance(error, RequestValidationError):
        detail = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    detail = service.without_paths(detail)
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


async def _unread_body(service: Service, request: Request, error: Exception) -> Response:
    """FastAPI hides why it could not read a body, such as no room for an upload."""
    assert isinstance(error, HTTPException)
    if isinstance(error.__cause__, OSError | RecursionError):
        return _refusal(service, request, error.__cause__)
    return await http_exception_handler(request, error)


def create_app(service: Service, token: str, is_stopping: Callable[[], bool]) -> Guard:
    # FastAPI's own pages of documentation load scripts from elsewhere.
    app = FastAPI(title="gfxtune", version=version("gfxtune"), docs_url=None, redoc_url=None)
    for kind in _STATUSES:
        app.add_exception_handler(kind, partial(_refusal, service))
    app.add_exception_handler(HTTPException, partial(_unread_body, service))
    reads = SharedReads()
    app.include_router(job_routes(service, reads, is_stopping))
    app.include_router(run_routes(service, reads))
    app.include_router(history_routes(service, reads))

    @app.get("/api/devices")
    async def list_devices() -> list[dict[str, Any]]:
        return views.devices(service)

    @app.get("/api/targets")
    async def list_targets() -> list[dict[str, Any]]:
        return [gpu.attributes() for gpu in AMD_PRODUCTS]

    @app.get("/healthz", openapi_extra={"security": []})
    def check_health() -> dict[str, str]:
        """503 if the log cannot be read."""
        try:
            service.queue.counts()
        except LogError as error:
            raise HTTPException(503, service.without_paths(str(error))) from error
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        return Response(metrics.exposition(service), media_type=CONTENT_TYPE_LATEST)

    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    app.openapi = lambda: schema  # type: ignore[method-assign]
    app.mount("/", StaticFiles(directory=PAGE_FOLDER, html=True))
    return Guard(app, token, service.settings.max_upload_mib << 20)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error


def serve(settings: Settings, host: str, port: int, token: str) -> None:
    """Until SIGTERM, SIGINT or SIGHUP."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gfxtune").setLevel(logging.INFO)
    server: uvicorn.Server | None = None
    for number in (signal.SIGTERM, signal.SIGINT):
        # uvicorn raises the signal again once it has stopped.
        signal.signal(number, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # not under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with _listen(host, port) as listener, start_service(settings) as service:
        address, port = listener.getsockname()[:2]
        app = create_app(service, token, lambda: bool(server and server.should_exit))
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=GRACE_S)
        )
        if not ip_address(address).is_loopback:
            print("note: other machines can connect, and nothing is encrypted", file=sys.stderr)
        gpus = ", ".join(f"{device} ({device.gpu.name})" for device in service.devices) or "no GPU"
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        print(f"serving {service.log.database.name} at {url} with {gpus}", file=sys.stderr)
        gc.freeze()  # Or each full collection would stall all requests for 40 ms.
        server.run([listener])
