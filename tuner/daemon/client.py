"""A daemon, from Python."""

import io
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeVar, Unpack
from urllib.parse import quote
from zipfile import BadZipFile, ZipFile

from pydantic import TypeAdapter, ValidationError

from logs.jobs import UNFINISHED, JobStatus
from logs.records import CurvePoint
from tuner.arrays import write_arrays
from tuner.choices import Choices
from tuner.daemon.connection import QUICK, Connection
from tuner.errors import GfxtuneError, InputError, writing
from tuner.frontend.sample import Sample
from tuner.job.listener import Listener
from tuner.job.report import Report
from tuner.job.request import budget_of
from tuner.options import (
    FILE,
    FLAGS,
    OPTIONS,
    StrPath,
    TuningOptions,
    as_written,
    listing_options,
    normalised,
)
from tuner.termination import unwinding_on_termination

_PAGE = 1000
Shape = TypeVar("Shape")


def _parsed(shape: type[Shape], data: Any) -> Shape:
    try:
        return TypeAdapter(shape).validate_python(data)
    except ValidationError as error:
        raise GfxtuneError("the server's answer is not that of a gfxtune daemon") from error


Upload = tuple[str, tuple[str, IO[bytes]]]
"""A field of the form, with a file's name and content, as httpx takes it."""


def _model_uploads(model: str, stack: ExitStack) -> list[Upload]:
    """None for a built-in model."""
    from tuner.frontend.onnx_model import is_builtin, read_graph, weight_files

    if is_builtin(model):
        return []
    weights = weight_files(read_graph(model), model)
    uploads = [("model", (Path(model).name, _opened(Path(model), stack)))]
    return uploads + [("weights", (name, _opened(path, stack))) for name, path in weights.items()]


def _sample_file(inputs: StrPath | Mapping[str, Any]) -> IO[bytes]:
    file = io.BytesIO()
    write_arrays(file, Sample.of(inputs).arrays)
    return file


def _file_field(name: str, value: Any) -> str | None:
    """The field of the form that takes an option as a file, if its value is one."""
    option = OPTIONS[name]
    if option.kind is FILE:
        return FLAGS[name]
    return option.file_field if option.file_field and Path(value).is_file() else None


class Client:
    def __init__(self, server: str, token: str | None = None) -> None:
        self._connection = Connection(server, token)

    def __str__(self) -> str:
        return str(self._connection)

    def close(self) -> None:
        self._connection.close()

    def _ask(self, shape: type[Shape], path: str, method: str = "GET", **request: Any) -> Shape:
        return _parsed(shape, self._connection.request(method, path, **request))

    @listing_options
    def submit(self, model: StrPath, **options: Unpack[TuningOptions]) -> JobStatus:
        """With the options of `tuner.tune`. It returns once the daemon has the job on its disk."""
        given = normalised(options)
        # What these refuse is not worth an upload.
        Choices.among(given)
        budget_of(given.get("trials"), given.get("time_s"))
        with ExitStack() as stack:
            uploads = _model_uploads(str(model), stack)
            form = {"key": uuid.uuid4().hex}
            if not uploads:
                form["builtin"] = str(model)
            for name, value in given.items():
                if field := _file_field(name, value):
                    file = _sample_file(value) if name == "inputs" else _opened(Path(value), stack)
                    uploads.append((field, (field, file)))
                else:
                    form |= as_written({name: value})
            return self._ask(JobStatus, "api/jobs", "POST", data=form, files=uploads)

    def jobs(self) -> list[JobStatus]:
        """The latest first."""
        found = page = self._ask(list[JobStatus], f"api/jobs?limit={_PAGE}", timeout=QUICK)
        while len(page) == _PAGE:
            path = f"api/jobs?limit={_PAGE}&before={page[-1].id}"
            found = found + (page := self._ask(list[JobStatus], path, timeout=QUICK))
        return found

    def job(self, number: int) -> JobStatus:
        return self._ask(JobStatus, f"api/jobs/{number}", timeout=QUICK)

    def cancel(self, number: int) -> JobStatus:
        return self._ask(JobStatus, f"api/jobs/{number}/cancel", "POST", timeout=QUICK)

    def delete(self, number: int) -> None:
        """A job that has ended. Its upload goes with the last job that needs it."""
        self._connection.request("DELETE", f"api/jobs/{number}", repeatable=False)

    def resume(
        self, number: int, *, trials: int | None = None, time_s: float | None = None
    ) -> JobStatus:
        more = as_written({"trials": trials, "time_s": time_s})
        path = f"api/jobs/{number}/resume"
        return self._ask(JobStatus, path, "POST", repeatable=False, json=more)

    def wait(self, number: int, listener: Listener | None = None) -> JobStatus:
        """Until the job is done, has failed or is cancelled; a restart of the daemon is no end."""
        listener = listener or Listener()
        events = self._connection.events(f"api/jobs/{number}/events")
        told = 0
        while True:
            event = next(events)
            job = _parsed(JobStatus, event["job"])
            for note in job.notes[told:]:
                listener.note(note)
            if job.state not in UNFINISHED:
                return job
            if event["report"]:
                listener.progress(_parsed(Report, event["report"]))
            told = len(job.notes)

    def devices(self) -> list[dict[str, Any]]:
        return self._ask(list[dict[str, Any]], "api/devices", timeout=QUICK)

    def show(self, *, run: int | None = None) -> Report:
        return self._ask(Report, _run_path(run), timeout=QUICK)

    def replay(self, *, run: int | None = None) -> list[CurvePoint]:
        return self._ask(list[CurvePoint], f"{_run_path(run)}/curve")

    def schedule(self, task: str, *, run: int | None = None) -> dict[str, Any]:
        path = f"{_run_path(run)}/tasks/{quote(task, safe='')}"
        return self._ask(dict[str, Any], path)

    def export(self, folder: StrPath, *, run: int | None = None) -> Report:
        from gfxtune_runtime.bundle import variants_of
        from tuner.exporting.folder import refuse_foreign_folder, replacing

        refuse_foreign_folder(Path(folder))
        run = self.show(run=run).run
        with (
            unwinding_on_termination(),
            writing("the download to a temporary file"),
            tempfile.TemporaryFile() as download,
        ):
            with self._connection.stream("GET", f"{_run_path(run)}/bundle") as response:
                download.writelines(response.iter_bytes(1 << 20))
            try:
                with ZipFile(download) as archive, replacing(Path(folder)) as staged:
                    archive.extractall(staged)
                    variants_of(staged)
            except BadZipFile as error:
                raise GfxtuneError(f"the download is damaged: {error}") from error
        return self.show(run=run)


def _run_path(run: int | None) -> str:
    return f"api/runs/{'latest' if run is None else run}"


def _opened(path: Path, stack: ExitStack) -> IO[bytes]:
    try:
        return stack.enter_context(path.open("rb"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
