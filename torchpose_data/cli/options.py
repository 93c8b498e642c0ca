"""The arguments and options that commands share."""

from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str,
    Argument(metavar="SOURCE", help="An experiment's YAML file, an LMDB, annotations or a list."),
]
Overrides = Annotated[
    list[str] | None,
    Argument(
        metavar="KEY=VALUE",
        help="Settings to change, such as train.source=lmdb stride=4 batch_size=8.",
        show_default=False,
    ),
]
Split = Annotated[str | None, Option(metavar="NAME", help="The split: train, val or test.")]
Images = Annotated[str | None, Option(metavar="DIR", help="The images' directory, archive or URL.")]
Masks = Annotated[str | None, Option(metavar="DIR", help="The mask directory of OpenPose JSON.")]
Skeleton = Annotated[
    str | None,
    Option("--skeleton", metavar="NAME|FILE", help="A preset skeleton, or its YAML file."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output.")]
Seed = Annotated[int, Option(help="The random seed.")]
Workers = Annotated[int | None, Option(metavar="N", help="Threads. [default: one per core]")]
