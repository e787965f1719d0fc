"""A daemon, from Python."""

import io
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote
from zipfile import BadZipFile, ZipFile

from pydantic import TypeAdapter, ValidationError

from logs.jobs import UNFINISHED, JobStatus
from logs.records import CurvePoint
from tuner import StrPath
from tuner.daemon.connection import Connection
from tuner.errors import GfxtuneError, InputError, writing
from tuner.job.listener import Listener
from tuner.job.options import Options, budget_of
from tuner.job.report import Report
from tuner.termination import unwinding_on_termination

_PAGE = 1000
_FORM_OPTIONS = "target", "device", "dtype", "max_threads", "strategy", "seed"
Shape = TypeVar("Shape")


def _parsed(shape: type[Shape], data: Any) -> Shape:
    try:
        return TypeAdapter(shape).validate_python(data)
    except ValidationError as error:
        raise GfxtuneError("the server's answer is not that of a gfxtune daemon") from error


def _model_files(model: str) -> list[tuple[str, str, Path]]:
    from tuner.frontend.onnx_model import is_builtin, read_graph, weight_files

    if is_builtin(model):
        return []
    weights = weight_files(read_graph(model), model).items()
    return [("model", Path(model).name, Path(model)), *(("weights", *each) for each in weights)]


def _sample_file(inputs: StrPath | Mapping[str, Any]) -> IO[bytes]:
    from tuner.arrays import write_arrays
    from tuner.job.sample import Sample

    write_arrays(file := io.BytesIO(), Sample.of(inputs).arrays)
    return file


class Client:
    def __init__(self, server: str, token: str | None = None) -> None:
        self._connection = Connection(server, token)

    def __str__(self) -> str:
        return str(self._connection)

    def close(self) -> None:
        self._connection.close()

    def _ask(self, shape: type[Shape], path: str, method: str = "GET", **request: Any) -> Shape:
        return _parsed(shape, self._connection.request(method, path, **request))

    def submit(
        self,
        model: StrPath,
        *,
        inputs: StrPath | Mapping[str, Any] | None = None,
        trials: int | None = None,
        time_s: float | None = None,
        **choices: Any,
    ) -> JobStatus:
        """With the options of `tuner.tune`. It returns once the daemon has the job on its disk."""
        options, budget = Options.of(**choices), budget_of(trials, time_s)
        files = _model_files(str(model))
        form: dict[str, Any] = {name: getattr(options, name) for name in _FORM_OPTIONS}
        form |= {"key": uuid.uuid4().hex, "trials": budget.trials}
        form["time"] = budget.seconds and f"{budget.seconds:f}s"
        form["builtin"] = None if files else str(model)
        form["shape"] = [
            f"{name}={'x'.join(map(str, shape))}"
            for name, shapes in options.shapes.items()
            for shape in shapes
        ]
        if options.schedules:
            files.append(("schedules", "schedules.json", Path(options.schedules)))
        if options.target and Path(options.target).is_file():
            files.append(("rocminfo", "rocminfo.txt", Path(form.pop("target"))))
        with ExitStack() as stack:
            uploads = [(part, (name, _opened(path, stack))) for part, name, path in files]
            if inputs is not None:
                uploads.append(("inputs", ("inputs.npz", _sample_file(inputs))))
            data = {name: value for name, value in form.items() if value is not None}
            return self._ask(JobStatus, "api/jobs", "POST", data=data, files=uploads)

    def jobs(self) -> list[JobStatus]:
        """The latest first."""
        found = page = self._ask(list[JobStatus], f"api/jobs?limit={_PAGE}")
        while len(page) == _PAGE:
            path = f"api/jobs?limit={_PAGE}&before={page[-1].id}"
            found = found + (page := self._ask(list[JobStatus], path))
        return found

    def job(self, number: int) -> JobStatus:
        return self._ask(JobStatus, f"api/jobs/{number}")

    def cancel(self, number: int) -> JobStatus:
        return self._ask(JobStatus, f"api/jobs/{number}/cancel", "POST")

    def resume(
        self, number: int, *, trials: int | None = None, time_s: float | None = None
    ) -> JobStatus:
        more = {"trials": trials, "time": None if time_s is None else f"{time_s:f}s"}
        path = f"api/jobs/{number}/resume"
        return self._ask(JobStatus, path, "POST", repeatable=False, json=more)

    def wait(self, number: int, listener: Listener | None = None) -> JobStatus:
        """Until the job is done, has failed or is cancelled; a restart of the daemon is no end."""
        events, told, listener = (
            self._connection.events(f"api/jobs/{number}/events"),
            0,
            listener or Listener(),
        )
        while True:
            job = _parsed(JobStatus, (event := next(events))["job"])
            for note in job.notes[told:]:
                listener.note(note)
            if job.state not in UNFINISHED:
                return job
            if event["report"]:
                listener.progress(_parsed(Report, event["report"]))
            told = len(job.notes)

    def devices(self) -> list[dict[str, Any]]:
        return self._ask(list[dict[str, Any]], "api/devices")

    def show(self, *, run: int | None = None) -> Report:
        return self._ask(Report, _run_path(run))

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
