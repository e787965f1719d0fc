"""The `gfxtune` command."""

import gc
import sys

from tuner.errors import GfxtuneError


def main() -> None:
    from tuner.cli import bundles, daemon, gpus, tuning
    from tuner.cli.common import app, log_app

    for module in (tuning, bundles, gpus, daemon):
        for command in module.COMMANDS:
            app.command()(command)
    for command in tuning.LOG_COMMANDS:
        log_app.command()(command)
    app.add_typer(log_app, name="log")
    try:
        app(prog_name="gfxtune")
    except (GfxtuneError, OSError, MemoryError) as error:
        print(f"gfxtune: error: {error or 'out of memory'}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        gc.freeze()  # Collecting TVM's objects on the way out takes a third of a second.
