"""The API of the dashboard's list."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tuner.daemon import history
from tuner.daemon.job_routes import Number
from tuner.daemon.service import Service
from tuner.daemon.sharing import SharedReads
from tuner.options import MAX_NUMBER


def history_routes(service: Service, reads: SharedReads) -> APIRouter:
    router = APIRouter(prefix="/api/history", tags=["history"])

    @router.get("", response_model=history.History)
    async def get_history(limit: Annotated[int, Query(ge=1, lt=MAX_NUMBER)] = 50) -> Response:
        """All unfinished jobs, then the latest `limit` of other jobs and of runs without one."""
        return await reads.response(history.History, history.latest, service, limit)

    @router.get("/jobs/{job}", response_model=history.Entry)
    async def get_entry_of_job(job: Number) -> Response:
        return await reads.response(history.Entry, history.of_job, service, job)

    @router.get("/runs/{run}", response_model=history.Entry)
    async def get_entry_of_run(run: Number) -> Response:
        return await reads.response(history.Entry, history.of_run, service, run)

    return router
