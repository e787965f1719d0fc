"""A writer for other processes, which must be able to import it by name."""

from logs.records import Trial
from logs.store import open_log


def write_trials(path, count):
    with open_log(path) as log:
        run = log.start_run(log.run())
        for number in range(count):
            log.add_trial(run, Trial("a", "tiled", {"x": number}, 50.0))
        return log.spent(run)[0]
