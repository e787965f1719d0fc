"""The API of the queue."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Body, Form, Path, Query, Response
from fastapi.responses import StreamingResponse

from logs.jobs import UNFINISHED, JobStatus
from tuner.daemon import views
from tuner.daemon.service import NotFoundError, Service
from tuner.daemon.sharing import SharedReads
from tuner.options import MAX_NUMBER

# mypy cannot take a class that is made at run time for a type.
if TYPE_CHECKING:
    from tuner.daemon.form import Fields as BudgetFields
    from tuner.daemon.form import JobFields as JobForm
else:
    from tuner.daemon.form import BudgetFields, JobForm

EVENT_INTERVAL_S = 0.25
Number = Annotated[int, Path(ge=1, le=MAX_NUMBER)]


def job_routes(service: Service, reads: SharedReads, is_stopping: Callable[[], bool]) -> APIRouter:
    router = APIRouter(prefix="/api/jobs", tags=["jobs"])

    @router.get("/{job}", response_model=JobStatus)
    async def get_job(job: Number) -> Response:
        return await reads.response(JobStatus, service.job, job)

    @router.get("", response_model=list[JobStatus])
    async def list_jobs(
        limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
        before: Annotated[int, Query(ge=1, le=MAX_NUMBER, description="For paging.")] = MAX_NUMBER,
    ) -> Response:
        """The latest first."""
        return await reads.response(list[JobStatus], service.jobs, limit, before)

    @router.post("", status_code=201)
    def submit(form: Annotated[JobForm, Form(media_type="multipart/form-data")]) -> JobStatus:
        return service.submit(form.submission())

    @router.delete("/{job}", status_code=204)
    def delete(job: Number) -> None:
        """A job that has ended. Its upload goes with the last job that needs it."""
        service.delete(job)

    @router.post("/{job}/cancel")
    def cancel(job: Number) -> JobStatus:
        return service.cancel(job)

    @router.post("/{job}/resume")
    def resume(job: Number, more: Annotated[BudgetFields | None, Body()] = None) -> JobStatus:
        """Queues a job that has ended again; a budget adds to its own."""
        return service.resume(job, (more or BudgetFields()).budget())

    @router.get("/{job}/events", response_class=StreamingResponse)
    async def follow(job: Number) -> StreamingResponse:
        """Server-sent events, `{job, report}`, as either changes, until the job has ended."""
        first = await reads.json(views.Event, views.event, service, job)

        async def events() -> AsyncIterator[bytes]:
            sent = b""
            latest = first
            while not is_stopping():
                # A comment keeps the connection alive.
                yield b":\n\n" if latest == sent else b"data: %s\n\n" % latest
                if json.loads(sent := latest)["job"]["state"] not in UNFINISHED:
                    return
                await asyncio.sleep(EVENT_INTERVAL_S)
                try:
                    latest = await reads.json(views.Event, views.event, service, job)
                except NotFoundError:
                    return  # It has been deleted, as the client learns when it asks again.

        return StreamingResponse(events(), 200, {"x-accel-buffering": "no"}, "text/event-stream")

    return router
