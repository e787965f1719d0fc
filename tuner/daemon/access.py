"""The token that lets a client in."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from tuner.errors import InputError

TOKEN_VARIABLE = "GFXTUNE_TOKEN"


def token_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "gfxtune", "token")


def usable(token: str) -> str:
    if not (token := token.strip()) or not all("!" <= letter <= "~" for letter in token):
        raise InputError("a token must be ASCII letters, digits and signs, without spaces")
    return token


def own_token() -> str:
    """This user's, made on first use."""
    path = token_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        # A temporary file is its owner's alone, and linking it shows it whole or not at all.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as fresh, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=fresh, flush=True)
            os.fsync(fresh.fileno())
            os.link(fresh.name, path)
    if path.stat().st_mode & 0o077:
        raise InputError(f"others can read the token in {path}: delete it, and a new one is made")
    return usable(path.read_text())
