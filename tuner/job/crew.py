"""A crew is all the worker processes of one job: its compilers, and a station for each GPU.

It may be on this machine or on a cluster. It starts first, and imports while the model is read.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass

from gfxtune_runtime.devices import NoDeviceError
from tuner.measure.station import LocalStation, Posting
from tuner.workers import Pool, Workers, usable_cores

MAX_COMPILERS = 32


@dataclass(frozen=True)
class Crew:
    compilers: Workers
    start_stations: Callable[[str | None], list[Posting]]

    def post(self, device: str | None) -> list[Posting]:
        """Puts a station on each of the identical GPUs that `--device` means."""
        try:
            return self.start_stations(device)
        except NoDeviceError as error:
            hint = "`gfxtune doctor` tells more, and `tune --target NAME` needs no GPU"
            raise NoDeviceError(f"{error}; {hint}") from error


@contextmanager
def start_crew(measuring: bool, max_compilers: int = MAX_COMPILERS) -> Iterator[Crew]:
    # While measuring, the search and the GPU's worker each want a core, if there are enough.
    cores = usable_cores()
    count = min(max(cores - 2, min(cores, 2)) if measuring else cores, max_compilers)
    with ExitStack() as stack:

        def new_station() -> LocalStation:
            return stack.enter_context(closing(LocalStation()))

        def start_stations(spec: str | None) -> list[Posting]:
            station = new_station()
            first, *others = station.find(spec)
            return [Posting(station, first), *(Posting(new_station(), other) for other in others)]

        compilers = stack.enter_context(closing(Pool(count, ["tuner.job.worker_side"])))
        yield Crew(compilers, start_stations)


def export_crew() -> AbstractContextManager[Crew]:
    """Writing a bundle compiles next to nothing."""
    return start_crew(measuring=False, max_compilers=1)
