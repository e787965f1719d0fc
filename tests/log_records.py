"""A small run, for tests of the log."""

from logs.records import Budget, Run, Setup, TaskEntry, Trial

SETUP = Setup("gfx942", {"name": "mi300x"}, True, 0, "", "a compiler", "")
TASKS = [
    TaskEntry("a", "first'; drop table trials; --", 2, 10, 1.0, {"lds": 3}),
    TaskEntry("b", "second", 1, 20, 1.0, {}),
]
RUN = Run("model.onnx", "0" * 64, {"seed": 0}, SETUP, TASKS, Budget(40))


def kept(task, latency_us, **fields):
    return Trial(
        task,
        "tiled",
        {"x": int(latency_us)},
        latency_us,
        binary_sha256=f"{task}{latency_us}",
        kept=True,
        wall_s=1,
        **fields,
    )
