"""HTTP to a daemon: its token, its errors as ours, and patience while it restarts."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from typing import Any

import httpx

from tuner.daemon.access import TOKEN_VARIABLE, own_token, token_file, usable
from tuner.daemon.identity import is_own_daemon
from tuner.errors import GfxtuneError, InputError, StorageError

RECONNECT_S = 60
"""How long to wait for a daemon that was there, and may be restarting."""
SILENCE_S = 30
"""How long a daemon may take over a question that needs no work, before it counts as frozen."""
_CONNECT_S = 10
QUICK = httpx.Timeout(SILENCE_S, connect=_CONNECT_S)
_LOOPBACK = "127.0.0.1", "::1", "localhost"


class UnreachableError(GfxtuneError):
    """The daemon does not answer."""


class Connection:
    def __init__(self, server: str, token: str | None = None) -> None:
        """The token is by default GFXTUNE_TOKEN or, for the user's own daemon, the stored one."""
        try:
            url = httpx.URL(server if "://" in server else f"http://{server}")
        except httpx.InvalidURL as error:
            raise InputError(f"the server {server!r} is not a URL: {error}") from error
        is_local, token = url.host in _LOOPBACK, token or os.environ.get(TOKEN_VARIABLE)
        if not token and not (is_local and url.scheme == "http" and token_file().exists()):
            raise InputError(f"set {TOKEN_VARIABLE} to the daemon's token")
        self._has_answered = False
        self._token = usable(token) if token else own_token()
        # httpx reports each new connection to this before it sends anything over it.
        self._extensions = {} if token else {"trace": self._require_own_daemon}
        self._http = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {self._token}"},
            timeout=httpx.Timeout(None, connect=_CONNECT_S),
            trust_env=not is_local,  # A proxy has no business with a local token.
            verify=url.scheme == "https",  # Loading the certificates takes time.
        )

    def __str__(self) -> str:
        return self._http.base_url.netloc.decode()

    def close(self) -> None:
        self._http.close()

    def _require_own_daemon(self, event: str, details: dict[str, Any]) -> None:
        if event != "connection.connect_tcp.complete":
            return
        stream = details["return_value"]
        with ExitStack() as on_failure:
            on_failure.callback(stream.close)
            connection = stream.get_extra_info("socket")
            connection.settimeout(RECONNECT_S)
            try:
                is_own = is_own_daemon(connection, self._token)
            except OSError as error:
                raise httpx.ConnectError(str(error)) from error
            except HTTPException:
                is_own = False
            if not is_own:
                raise InputError(
                    f"what listens at {self} cannot prove that it is your own daemon, so it does"
                    f" not get the token in {token_file()}; if you trust it, as behind a tunnel"
                    f" or a proxy, set {TOKEN_VARIABLE} to its token"
                )
            on_failure.pop_all()

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(
                method, path, extensions=self._extensions, **request
            ) as response:
                self._has_answered = True
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.TransportError as error:
            self._has_answered |= isinstance(
                error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError
            )
            raise UnreachableError(f"no answer from {self._http.base_url}: {error}") from error
        except (json.JSONDecodeError, RecursionError) as error:
            raise GfxtuneError(f"{self._http.base_url} is not a gfxtune daemon") from error

    def _pause(self, error: UnreachableError, since: float) -> None:
        if not self._has_answered or time.monotonic() > since + RECONNECT_S:
            raise error
        time.sleep(0.25)

    def request(self, method: str, path: str, repeatable: bool = True, **request: Any) -> Any:
        since = time.monotonic()
        while True:
            try:
                with self.stream(method, path, **request) as response:
                    return json.loads(response.read() or "null")
            except UnreachableError as error:
                if not repeatable:
                    raise
                self._pause(error, since)

    def events(self, path: str) -> Iterator[dict[str, Any]]:
        """Server-sent events, for as long as they are asked for."""
        since = time.monotonic()
        while True:
            try:
                with self.stream("GET", path, timeout=QUICK) as response:
                    for line in response.iter_lines():
                        since = time.monotonic()
                        if line.startswith("data:"):
                            yield json.loads(line.removeprefix("data:"))
                raise UnreachableError("the daemon has stopped")
            except UnreachableError as error:
                self._pause(error, since)


def _refusal(response: httpx.Response) -> GfxtuneError:
    is_ours = "json" in response.headers.get("content-type", "")
    detail = json.loads(response.read()).get("detail") if is_ours else None
    kind = InputError if response.status_code in (400, 401, 404, 413, 422) else GfxtuneError
    if response.status_code in (502, 503, 504):
        kind = UnreachableError
    if response.status_code == 507:
        kind = StorageError
    return kind(detail or f"the server answers {response.status_code} {response.reason_phrase}")
