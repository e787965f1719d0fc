"""The API of the log's runs, whether a job or the command line made them."""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.responses import FileResponse

from logs.curve import curve
from logs.records import CurvePoint
from tuner.daemon import views
from tuner.daemon.service import Service
from tuner.daemon.sharing import SharedReads
from tuner.job.report import Report

RunName = Annotated[str, Path(pattern=r"^(latest|[1-9][0-9]{0,8})$", examples=["1", "latest"])]


def _number(run: str) -> int | None:
    return None if run == "latest" else int(run)


def run_routes(service: Service, reads: SharedReads) -> APIRouter:
    router = APIRouter(prefix="/api/runs", tags=["runs"])
    # A curve goes over every trial, and must not hold the quick reads up.
    slow_reads = SharedReads()

    def curve_of(number: int | None) -> list[CurvePoint]:
        return curve(service.log, views.find_run(service, number))

    def archive(run: RunName) -> Iterator[Any]:
        with service.zipped_bundle(views.find_run(service, _number(run)).id) as path:
            yield path

    @router.get("/{run}", response_model=Report)
    async def get_report(run: RunName) -> Response:
        """The task table, as `gfxtune show --json` gives it."""
        return await reads.response(Report, views.report, service, _number(run))

    @router.get("", response_model=list[views.RunSummary])
    async def list_runs(limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Response:
        return await reads.response(list[views.RunSummary], views.runs, service, limit)

    @router.get("/{run}/curve", response_model=list[CurvePoint])
    async def get_curve(run: RunName) -> Response:
        return await slow_reads.response(list[CurvePoint], curve_of, _number(run))

    @router.get("/{run}/tasks/{task}")
    def get_schedule(run: RunName, task: str) -> views.Schedule:
        """The best schedule of the task of that name, with its registers and assembly."""
        return views.schedule(service, _number(run), task)

    @router.get("/{run}/bundle", response_class=FileResponse)
    def download_bundle(path: Annotated[Any, Depends(archive)]) -> FileResponse:
        return FileResponse(path, media_type="application/zip", filename="bundle.zip")

    return router
