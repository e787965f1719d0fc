"""The stored token goes to the user's own daemon alone. Every listener here is the test's own."""

import os
import socket
import threading
from contextlib import closing, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest

import tuner
from tests.conftest import Shell
from tests.daemons import Daemon
from tuner.daemon import identity

REFUSAL = "cannot prove that it is your own daemon"
NO_JOBS = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n[]"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(Shell(tmp_path_factory.mktemp("daemon")), token="") as started:
        yield started


@pytest.fixture
def token(daemon, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(daemon.shell.folder / "config"))
    monkeypatch.delenv("GFXTUNE_TOKEN", raising=False)
    return (daemon.shell.folder / "config" / "gfxtune" / "token").read_text().strip()


@contextmanager
def listener(answer, port=0):
    """Gives its URL, and all that it has heard."""
    heard = bytearray()

    class Handler(BaseRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                while request := self.request.recv(1 << 16):
                    heard.extend(request)
                    self.request.sendall(answer(request))

    class Server(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", heard
        finally:
            server.shutdown()


def jobs_at(url, token=None):
    with closing(tuner.connect(url, token)) as client:
        return client.jobs()


def test_the_own_daemon_gets_it(daemon, token):
    assert jobs_at(daemon.url) == jobs_at(f"localhost:{daemon.port}") == []


def echoing(request):
    signature = request.partition(b"gfxtune-challenge: ")[2].split()[1]
    return b"HTTP/1.1 200 OK\r\ngfxtune-proof: %s\r\n\r\n" % signature


@pytest.mark.parametrize("answer", [lambda _: NO_JOBS, lambda _: b"SSH-2.0\r\n", echoing])
def test_another_listener_does_not(token, answer):
    with listener(answer) as (url, heard), pytest.raises(tuner.InputError, match=REFUSAL):
        jobs_at(url)
    assert heard and token.encode() not in heard


def test_a_relay_to_the_own_daemon_gets_only_a_token_that_is_given(daemon, token):
    def relay(request):
        with socket.create_connection(("127.0.0.1", int(daemon.port))) as onward:
            onward.sendall(request.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
            return onward.makefile("rb").read()

    with listener(relay) as (url, heard):
        with pytest.raises(tuner.InputError, match=REFUSAL):
            jobs_at(url)
        assert token.encode() not in heard
        assert jobs_at(url, token) == []


def test_nor_does_one_that_takes_the_port_over(daemon, token):
    with closing(tuner.connect(daemon.url)) as client:
        assert client.jobs() == []
        daemon.stop()
        with listener(lambda _: NO_JOBS, int(daemon.port)) as (_, heard):
            with pytest.raises(tuner.InputError, match=REFUSAL):
                client.jobs()
            assert token.encode() not in heard
        daemon.start()
        assert client.jobs() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize(("owner", "is_trusted"), [(0, True), (54321, False)])
def test_a_right_proof_through_another_users_socket_is_not_enough(owner, is_trusted):
    """As through that user's tunnel to the same address on another machine."""

    def prove(server):
        with server.accept()[0] as accepted:
            os.fchown(accepted.fileno(), owner, owner)
            challenge = accepted.recv(1 << 16).decode().partition("challenge: ")[2].strip()
            proof = identity.proof_for(challenge, "token", accepted.getsockname())
            accepted.sendall(f"HTTP/1.1 200 OK\r\ngfxtune-proof: {proof}\r\n\r\n".encode())
            accepted.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=prove, args=[server]).start()
        with socket.create_connection(server.getsockname()) as connection:
            assert identity.is_own_daemon(connection, "token") == is_trusted


def test_a_stranger_gets_no_proof_to_try_guesses_on(daemon):
    response = daemon.http.head("/", headers={"gfxtune-challenge": "00 00"})
    assert response.status_code == 401 and "gfxtune-proof" not in response.headers
