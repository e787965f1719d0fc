"""The options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Report as JSON.")]
Log = Annotated[str, Option("--log", metavar="PATH-or-URL", help="The log of trials.")]
Run = Annotated[int | None, Option(metavar="N", min=1, help="Its number; default: the latest.")]
Device = Annotated[
    str | None, Option(metavar="[hip:|cuda:]N", help="Default: the first discrete AMD GPU.")
]

Server = Annotated[str, Option(metavar="URL", envvar="GFXTUNE_SERVER", help="The daemon.")]
MaybeServer = Annotated[str | None, Option(metavar="URL", help="A daemon, in place of --log.")]
Job = Annotated[int | None, Option(metavar="N", min=1, help="With --server: this job.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Ray cluster.")]

Model = Annotated[str, Argument(help="An ONNX file, or a built-in model such as resnet50.")]
Target = Annotated[
    str | None,
    Option(metavar="NAME-or-FILE", help="Estimate for this GPU, or saved rocminfo output."),
]
Devices = Annotated[
    str | None,
    Option(metavar="[hip:|cuda:]N|all", help="Measure on this GPU, or on all identical ones."),
]
Shapes = Annotated[
    list[str] | None,
    Option(
        metavar="input=1x3x224x224",
        help="Binds symbolic dimensions; repeat it for several batch sizes.",
    ),
]
Inputs = Annotated[
    Path | None,
    Option(metavar="sample.npz", help="Real inputs: for shapes, checks and precision."),
]
Dtype = Annotated[str | None, Option(metavar="fp16|bf16", help="Lowers the precision.")]
MaxThreads = Annotated[int | None, Option(metavar="N", help="Caps the workgroup.")]
Trials = Annotated[int | None, Option(metavar="N", help="A budget of trials, over all tasks.")]
Time = Annotated[str | None, Option(metavar="5m", help="A budget of time.")]
Strategy = Annotated[str | None, Option(metavar="NAME", help="Use it where it applies.")]
Seed = Annotated[int, Option(help="Seeds the search.")]
Schedules = Annotated[
    Path | None,
    Option(metavar="FILE", help="Start from a schedules.json; with no budget, only rebuild it."),
]
Export = Annotated[Path | None, Option(metavar="DIR", help="Then export the bundle.")]
