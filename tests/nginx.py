"""A real nginx on loopback, with the block that the manual gives."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.conftest import ROOT, skip_without
from tests.daemons import wait_until

_TEMPORARY = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx_before(daemon, folder):
    """Gives its URL. Its certificate is self-signed."""
    if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        skip_without("nginx")
    certify = "openssl req -x509 -nodes -subj /CN=test -newkey rsa:2048"
    files = "-keyout gfxtune.key -out gfxtune.crt"
    subprocess.run(f"{certify} {files}".split(), cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (block,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs" / "daemon.md").read_text(), re.S)
    block = block.replace(":8765", f":{daemon.port}").replace("/etc/ssl", str(folder))
    block = block.replace("listen 443", f"listen 127.0.0.1:{port}")
    paths = "".join(f"{name}_temp_path {folder}/{name};" for name in _TEMPORARY)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        f" http {{ access_log off; {paths} {block} }}"
    )
    command = [nginx, "-c", folder / "nginx.conf", "-e", folder / "nginx.log"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or _is_listening(port))
            assert process.poll() is None, (folder / "nginx.log").read_text()
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()
