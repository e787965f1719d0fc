import json
import os
import signal
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import create_engine

from tests import fake_hip, models

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# In the background or under nohup, the commands would ignore these too. No handler is inherited.
for ignorable in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(ignorable) == signal.SIG_IGN:
        signal.signal(ignorable, lambda number, frame: None)


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput") and "FAKE_HIP" not in os.environ:
        for lock in Path("/dev/shm").glob("gfxtune-double*"):
            with suppress(OSError):
                lock.unlink()


def skip_without(what):
    """CI installs every tool, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("GFXTUNE_TEST_ALL_TOOLS") else pytest.skip)(f"needs {what}")


@pytest.fixture
def llvm_tools():
    from benchmarks.assembly import llvm_tool

    if not all(map(llvm_tool, ("llvm-objdump", "llvm-readelf", "llc"))):
        skip_without("llvm-objdump-22, llvm-readelf-22 and llc-22")


@pytest.fixture
def real_hip():
    if not (root := os.environ.get("GFXTUNE_TEST_ROCM")):
        skip_without("GFXTUNE_TEST_ROCM, a folder with lib/libamdhip64.so")
    return root


@pytest.fixture
def new_postgres_url():
    """Makes empty databases on the server that GFXTUNE_TEST_POSTGRES names."""
    if not (server := os.environ.get("GFXTUNE_TEST_POSTGRES")):
        skip_without("GFXTUNE_TEST_POSTGRES, the URL of a PostgreSQL server")
    engine, names = create_engine(server, isolation_level="AUTOCOMMIT"), []
    with engine.connect() as connection:

        def make():
            names.append(f"test_{uuid.uuid4().hex}")
            connection.exec_driver_sql(f"CREATE DATABASE {names[-1]}")
            return engine.url.set(database=names[-1]).render_as_string(hide_password=False)

        yield make
        for name in names:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def new_location(request, tmp_path):
    """Makes places for logs, on each back end."""
    if request.param == "postgres":
        return request.getfixturevalue("new_postgres_url")
    return lambda: tmp_path / f"odd name?#%{uuid.uuid4().hex}.db"


@pytest.fixture
def recorded():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the data recorded on real AMD GPUs, in ../shared/data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _no_cache_of_the_user(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _an_empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


class Shell:
    """Runs `gfxtune` as a user does, in a folder, on a machine with no GPU unless one is faked."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {"ROCM_PATH": str(folder / "no-rocm")}
        self.prefix = []
        """What each command is started through."""

    def with_gpu(self, rocm_path, **settings):
        (self.folder / "faults").mkdir(exist_ok=True)
        places = {name: str(self.folder / name) for name in ("bundle", "faults")}
        self.environment |= {"ROCM_PATH": str(rocm_path), "FAKE_HIP": json.dumps(places | settings)}
        return self

    def start(self, *args, python=False):
        program = [sys.executable] if python else [Path(sys.executable).with_name("gfxtune")]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*self.prefix, *program, *map(str, args)],
            cwd=self.folder,
            env=self.environment,
            **pipes,
        )

    def __call__(self, *args, status=0, python=False):
        process = self.start(*args, python=python)
        out, errors = process.communicate(timeout=600)
        assert process.returncode == status, out + errors
        assert "Traceback" not in errors, errors
        return subprocess.CompletedProcess(args, status, out, errors)

    def json(self, *args, status=0):
        return json.loads(self(*args, "--json", status=status).stdout)

    def error(self, *args, status=2):
        """The one error that the command ends with."""
        (line,) = [x for x in self(*args, status=status).stderr.splitlines() if "error:" in x]
        return line


@pytest.fixture
def gfxtune(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    """For each major release of ROCm, a ROCM_PATH that holds the double."""
    return {major: fake_hip.build(tmp_path_factory.mktemp("rocm"), major) for major in (5, 6, 7)}


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A folder with the small network, its log for an MI210 and its bundle. Only to be read."""
    shell = Shell(tmp_path_factory.mktemp("tuned"))
    models.saved(models.small_network(), shell.folder)
    shell("tune", "model.onnx", "--target", "mi210", "--export", "bundle")
    return shell


def rows(shell, query="select id, task_id, strategy, knobs from trials order by id"):
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(f"file:{shell.folder}/gfxtune.db?mode=ro", uri=True)) as log,
    ):
        return log.execute(query).fetchall()
    return []
