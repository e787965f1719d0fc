"""A daemon, from Python."""

import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote
from zipfile import BadZipFile, ZipFile

import httpx
from pydantic import TypeAdapter, ValidationError

from logs.jobs import UNFINISHED, JobStatus
from logs.records import CurvePoint
from tuner import StrPath
from tuner.daemon.access import TOKEN_VARIABLE, own_token, token_file, usable
from tuner.errors import GfxtuneError, InputError
from tuner.job.listener import Listener
from tuner.job.options import Options, budget_of
from tuner.job.report import Report

RECONNECT_S = 60
"""How long to wait for a daemon that was there, and may be restarting."""
_LOOPBACK = "127.0.0.1", "::1", "localhost"
_PAGE = 1000
Shape = TypeVar("Shape")


class UnreachableError(GfxtuneError):
    """The daemon does not answer."""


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


class Client:
    def __init__(self, server: str, token: str | None = None) -> None:
        """The token is by default GFXTUNE_TOKEN or, on this machine only, the user's own."""
        try:
            url = httpx.URL(server if "://" in server else f"http://{server}")
        except httpx.InvalidURL as error:
            raise InputError(f"the server {server!r} is not a URL: {error}") from error
        is_local, token = url.host in _LOOPBACK, token or os.environ.get(TOKEN_VARIABLE)
        if not token and not (is_local and token_file().exists()):
            raise InputError(f"set {TOKEN_VARIABLE} to the daemon's token")
        self._has_answered = False
        self._http = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {usable(token) if token else own_token()}"},
            timeout=httpx.Timeout(None, connect=10),
            trust_env=not is_local,  # A proxy has no business with a local token.
            verify=url.scheme == "https",  # Loading the certificates takes time.
        )

    def __str__(self) -> str:
        return self._http.base_url.netloc.decode()

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def _stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request) as response:
                self._has_answered = True
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.TransportError as error:
            self._has_answered |= isinstance(
                error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError
            )
            raise UnreachableError(f"no answer from {self._http.base_url}: {error}") from error
        except json.JSONDecodeError as error:
            raise GfxtuneError(f"{self._http.base_url} is not a gfxtune daemon") from error

    def _pause(self, error: UnreachableError, since: float) -> None:
        if not self._has_answered or time.monotonic() > since + RECONNECT_S:
            raise error
        time.sleep(0.25)

    def _json(self, method: str, path: str, repeatable: bool = True, **request: Any) -> Any:
        since = time.monotonic()
        while True:
            try:
                with self._stream(method, path, **request) as response:
                    return json.loads(response.read())
            except UnreachableError as error:
                if not repeatable:
                    raise
                self._pause(error, since)

    def submit(
        self,
        model: StrPath,
        *,
        trials: int | None = None,
        time_s: float | None = None,
        **choices: Any,
    ) -> JobStatus:
        """With the options of `tuner.tune`. It returns once the daemon has the job on its disk."""
        options, budget = Options.of(**choices), budget_of(trials, time_s)
        files = _model_files(str(model))
        form: dict[str, Any] = vars(options) | {"key": uuid.uuid4().hex, "trials": budget.trials}
        form["time"] = budget.seconds and f"{budget.seconds:f}s"
        form["builtin"] = None if files else str(model)
        form["shape"] = [
            f"{name}={'x'.join(map(str, shape))}"
            for name, shapes in form.pop("shapes").items()
            for shape in shapes
        ]
        if options.schedules:
            files.append(("schedules", "schedules.json", Path(form.pop("schedules"))))
        if options.target and Path(options.target).is_file():
            files.append(("rocminfo", "rocminfo.txt", Path(form.pop("target"))))
        with ExitStack() as stack:
            uploads = [(part, (name, _opened(path, stack))) for part, name, path in files]
            data = {name: value for name, value in form.items() if value is not None}
            return _parsed(JobStatus, self._json("POST", "api/jobs", data=data, files=uploads))

    def jobs(self) -> list[JobStatus]:
        """The latest first."""
        found = page = _parsed(list[JobStatus], self._json("GET", f"api/jobs?limit={_PAGE}"))
        while len(page) == _PAGE:
            path = f"api/jobs?limit={_PAGE}&before={page[-1].id}"
            found = found + (page := _parsed(list[JobStatus], self._json("GET", path)))
        return found

    def job(self, number: int) -> JobStatus:
        return _parsed(JobStatus, self._json("GET", f"api/jobs/{number}"))

    def cancel(self, number: int) -> JobStatus:
        return _parsed(JobStatus, self._json("POST", f"api/jobs/{number}/cancel"))

    def resume(
        self, number: int, *, trials: int | None = None, time_s: float | None = None
    ) -> JobStatus:
        more = {"trials": trials, "time": None if time_s is None else f"{time_s:f}s"}
        answer = self._json("POST", f"api/jobs/{number}/resume", repeatable=False, json=more)
        return _parsed(JobStatus, answer)

    def _events(self, number: int) -> Iterator[dict[str, Any]]:
        since = time.monotonic()
        while True:
            try:
                with self._stream("GET", f"api/jobs/{number}/events") as response:
                    for line in response.iter_lines():
                        since = time.monotonic()
                        if line.startswith("data:"):
                            yield json.loads(line.removeprefix("data:"))
                raise UnreachableError("the daemon has stopped")
            except UnreachableError as error:
                self._pause(error, since)

    def wait(self, number: int, listener: Listener | None = None) -> JobStatus:
        """Until the job is done, has failed or is cancelled; a restart of the daemon is no end."""
        events, told, listener = self._events(number), 0, listener or Listener()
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
        return _parsed(list[dict[str, Any]], self._json("GET", "api/devices"))

    def show(self, *, run: int | None = None) -> Report:
        return _parsed(Report, self._json("GET", _run_path(run)))

    def replay(self, *, run: int | None = None) -> list[CurvePoint]:
        return _parsed(list[CurvePoint], self._json("GET", f"{_run_path(run)}/curve"))

    def schedule(self, task: str, *, run: int | None = None) -> dict[str, Any]:
        path = f"{_run_path(run)}/tasks/{quote(task, safe='')}"
        return _parsed(dict[str, Any], self._json("GET", path))

    def export(self, folder: StrPath, *, run: int | None = None) -> Report:
        from tuner.bundle.folder import refuse_foreign_folder, replacing
        from tuner.bundle.manifest import variants_of

        refuse_foreign_folder(Path(folder))
        run = self.show(run=run).run
        with tempfile.TemporaryFile() as download:
            with self._stream("GET", f"{_run_path(run)}/bundle") as response:
                download.writelines(response.iter_bytes(1 << 20))
            try:
                with replacing(Path(folder)) as staged, ZipFile(download) as archive:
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


def _refusal(response: httpx.Response) -> GfxtuneError:
    is_ours = "json" in response.headers.get("content-type", "")
    detail = json.loads(response.read()).get("detail") if is_ours else None
    kind = InputError if response.status_code in (400, 401, 404, 413, 422) else GfxtuneError
    if response.status_code in (502, 503):
        kind = UnreachableError
    return kind(detail or f"the server answers {response.status_code} {response.reason_phrase}")
