"""The API of the queue."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Form, Path, Query, Response, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from logs.jobs import UNFINISHED, JobStatus
from logs.records import Budget
from tuner.daemon import views
from tuner.daemon.service import Service, Submission
from tuner.daemon.sharing import SharedReads
from tuner.errors import InputError
from tuner.job.options import Options, budget_of
from tuner.parsing import parse_seconds, parse_shapes

EVENT_INTERVAL_S = 0.25
MAX_NUMBER = 2**31 - 1
Number = Annotated[int, Path(ge=1, le=MAX_NUMBER)]
Text = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f]*$")]


class BudgetFields(BaseModel):
    model_config = ConfigDict(extra="forbid")
    trials: int | None = None
    time: Text | None = Field(default=None, examples=["90s", "5m"])

    def budget(self) -> Budget:
        return budget_of(self.trials, parse_seconds(self.time))


class JobForm(BudgetFields):
    """The options of `gfxtune tune`. Where that takes a path, this takes the file."""

    model: UploadFile | None = None
    weights: list[UploadFile] = Field([], description="External weights, named as in the model.")
    builtin: Text | None = Field(None, description="In place of an upload.")
    target: Text | None = None
    rocminfo: UploadFile | None = Field(None, description="In place of a target's name.")
    device: Text | None = Field(None, description="Default: all twins of the first discrete GPU.")
    shape: list[Text] = Field([], examples=[["input=1x3x224x224"]])
    inputs: UploadFile | None = Field(None, description="Real inputs, as an .npz file.")
    dtype: Text | None = None
    max_threads: int | None = Field(None, le=MAX_NUMBER)
    strategy: Text | None = None
    seed: int = Field(0, le=MAX_NUMBER)
    schedules: UploadFile | None = None
    key: Text | None = Field(None, description="A request that repeats it makes no second job.")

    def submission(self) -> Submission:
        if (self.model and self.builtin) or (self.rocminfo and self.target):
            raise InputError("give a model or a built-in name, and a target or rocminfo, not both")
        choices = self.model_dump(include={"dtype", "max_threads", "strategy", "seed"})
        files: dict[str, Any] = {
            name: upload.file
            for name in ("model", "rocminfo", "schedules", "inputs")
            if (upload := getattr(self, name))
        }
        name = (self.model.filename if self.model else self.builtin) or "unnamed"
        return Submission(
            "".join(filter(str.isprintable, name))[:200],
            Options(self.target or None, self.device or None, parse_shapes(self.shape), **choices),
            self.budget(),
            weights=[(upload.filename or "", upload.file) for upload in self.weights],
            key=self.key or uuid.uuid4().hex,
            **files,
        )


def json_response(content: bytes) -> Response:
    return Response(content, media_type="application/json")


def job_routes(service: Service, reads: SharedReads, is_stopping: Callable[[], bool]) -> APIRouter:
    router = APIRouter(prefix="/api/jobs", tags=["jobs"])

    @router.get("/{job}", response_model=JobStatus)
    async def get_job(job: Number) -> Response:
        return json_response(await reads.json(JobStatus, service.job, job))

    @router.get("", response_model=list[JobStatus])
    async def list_jobs(
        limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
        before: Annotated[int, Query(ge=1, le=MAX_NUMBER, description="For paging.")] = MAX_NUMBER,
    ) -> Response:
        """The latest first."""
        return json_response(await reads.json(list[JobStatus], service.jobs, limit, before))

    @router.post("", status_code=201)
    def submit(form: Annotated[JobForm, Form(media_type="multipart/form-data")]) -> JobStatus:
        return service.submit(form.submission())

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
            sent, latest = b"", first
            while not is_stopping():
                # A comment keeps the connection alive.
                yield b":\n\n" if latest == sent else b"data: %s\n\n" % latest
                if json.loads(sent := latest)["job"]["state"] not in UNFINISHED:
                    return
                await asyncio.sleep(EVENT_INTERVAL_S)
                latest = await reads.json(views.Event, views.event, service, job)

        return StreamingResponse(events(), 200, {"x-accel-buffering": "no"}, "text/event-stream")

    return router
