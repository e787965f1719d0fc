"""The worker processes of a job. They start first, and import while the model is being read."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from tuner.measure.station import LocalStation, Posting
from tuner.workers import Pool, Workers, usable_cores

MAX_COMPILERS = 32
EXPORT_COMPILERS = 1
"""Writing a bundle compiles next to nothing."""


@dataclass(frozen=True)
class Crew:
    compilers: Workers
    post: Callable[[str | None], list[Posting]]
    """Puts a station on each of the identical GPUs that `--device` means."""


@contextmanager
def start_crew(measuring: bool, max_compilers: int = MAX_COMPILERS) -> Iterator[Crew]:
    # While measuring, the search and the GPU's worker each want a core, if there are enough.
    cores = usable_cores()
    count = min(max(cores - 2, min(cores, 2)) if measuring else cores, max_compilers)
    with ExitStack() as stack:

        def new_station() -> LocalStation:
            return stack.enter_context(closing(LocalStation()))

        def post(spec: str | None) -> list[Posting]:
            station = new_station()
            first, *others = station.find(spec)
            return [(station, first), *((new_station(), device) for device in others)]

        yield Crew(stack.enter_context(closing(Pool(count, ["tuner.job.worker_side"]))), post)
