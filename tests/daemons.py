"""A real daemon on loopback, as its users start it."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

import tuner

TOKEN = "a-token-for-tests"


def wait_until(condition, timeout_s=180):
    give_up = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.05)
    return result


class Daemon:
    def __init__(self, shell, *options, token=TOKEN):
        self.shell, self.options, self.port = shell, options, 0
        shell.environment |= {
            "XDG_CONFIG_HOME": str(shell.folder / "config"),
            "GFXTUNE_TOKEN": token,
        }
        self.output = shell.folder / f"daemon{id(self)}.txt"
        self.start()
        token = token or (shell.folder / "config" / "gfxtune" / "token").read_text().strip()
        self.client = tuner.connect(self.url, token)
        headers = {"authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=180, trust_env=False)

    def start(self):
        command = [Path(sys.executable).with_name("gfxtune"), "serve", "--port", self.port]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, (*self.shell.prefix, *command, *self.options))],
                cwd=self.shell.folder,
                env=self.shell.environment,
                stderr=output,
            )

        def announced():
            assert self.process.poll() is None, self.output.read_text()
            return re.search(r"at (http://127\.0\.0\.1:(\d+)) with", self.output.read_text())

        self.url, self.port = wait_until(announced).groups()

    def stop(self, blow=signal.SIGTERM):
        self.process.send_signal(blow)
        status = self.process.wait(60)
        assert "Traceback" not in self.output.read_text(), self.output.read_text()
        return status

    def wait_for_trials(self, job, count):
        wait_until(lambda: self.client.job(job.id).run)
        run = self.client.job(job.id).run
        wait_until(lambda: self.client.show(run=run).spent.trials >= count)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.stop()
