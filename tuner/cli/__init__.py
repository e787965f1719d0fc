"""The `gfxtune` command."""

import gc
import sys
from contextlib import suppress

from tuner.errors import GfxtuneError, writing
from tuner.garbage import collect_seldom


def _flush_output() -> None:
    """Left to Python's exit, a full disk would show as an ignored exception."""
    with writing("the standard output"), suppress(BrokenPipeError):
        try:
            print(end="", flush=True)
        except OSError:
            sys.stdout.close()  # Or Python would try again.
            raise


def main() -> None:
    collect_seldom()
    from tuner.cli import bundles, daemon, gpus, tuning
    from tuner.cli.common import app, log_app

    for module in (tuning, bundles, gpus, daemon):
        for command in module.COMMANDS:
            app.command()(command)
    for command in tuning.LOG_COMMANDS:
        log_app.command()(command)
    app.add_typer(log_app, name="log")
    try:
        try:
            app(prog_name="gfxtune")
        finally:
            _flush_output()
    except (GfxtuneError, OSError, MemoryError) as error:
        print(f"gfxtune: error: {error or 'out of memory'}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        gc.freeze()  # Collecting TVM's objects on the way out takes a third of a second.
