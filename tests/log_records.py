"""A small run, for tests of the log."""

from dataclasses import replace

from logs.records import Budget, Outline, Run, Setup, TaskEntry, Trial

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


def add_long_run(log, precision="fp32", batch=1, slowdown=1):
    """Of 30 tasks, each of which takes half as long again as the one before."""
    names = [f"conv3x3_{batch}x112x112_{number}to64_add_relu" for number in range(30)]
    tasks = [TaskEntry(f"{precision} {name}", name, 2, 10**6, 3.0, {"lds": 5}) for name in names]
    nodes = {
        task.key: [f"Conv '/layer{number}/{use}/Conv'" for use in ("first", "second")]
        for number, task in enumerate(tasks)
    }
    outline = Outline(precision, {"image": [[batch, 3, 224, 224]]}, nodes)
    run = replace(RUN, model="/nowhere/long.onnx", tasks=tasks, outline=outline, stopped="done")
    run = log.start_run(run)
    for number, task in enumerate(tasks):
        log.add_trial(run, kept(task.key, slowdown * 3 * 1.5**number))
    return run
