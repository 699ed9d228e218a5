"""The `salnet` command. A subcommand is a parser here, and a function that is imported on use."""

import atexit
import gc
import io
import os
import pkgutil
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from salnet import __version__
from salnet.utils.errors import SalnetError

_TRAIN_EXAMPLES = """examples:
  salnet train                                  a generated demo
  salnet train dataset=folder dataset.root=DIR dataset.background=good output=run
  salnet train dataset=table dataset.root=labels.csv decision.recall=0.95
  salnet train dataset=scene15 features=fusion model=svm trainer.devices=2

features: sift, backbone, fisher, layout, colour, ica, fusion. model: saliency, svm, nbnn, anomaly.
Add --show to list every setting and its value."""


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("salnet", description="Classify images, and localise the evidence.")
    parser.add_argument("--version", action="version", version=f"salnet {__version__}")
    add_parser = parser.add_subparsers(dest="command", required=True).add_parser
    model, device, output = (ArgumentParser(add_help=False) for _ in range(3))
    model.add_argument("model", type=_parse_path, help="a model file or a run directory")
    device.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if one works)")
    output.add_argument("--output", type=_parse_path, required=True, help="the new model file")
    data = ArgumentParser(add_help=False)  # for `load_labelled_samples`
    data.add_argument("data", type=_parse_path, help="a directory of classes, or a table")
    data.add_argument("overrides", nargs="*", metavar="dataset.KEY=VALUE", help="as in training")
    data.add_argument("--groups", metavar="REGEX", help="captures the part's name in each path")
    data.add_argument("--masks", type=_parse_path, metavar="DIR", help="<class>/<stem>.png")

    train = add_parser("train", help="train and test a model", epilog=_TRAIN_EXAMPLES)
    train.formatter_class = RawDescriptionHelpFormatter
    train.set_defaults(function="train:main")
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    train.add_argument("-m", "--multirun", action="store_true", help="run each of KEY=A,B in turn")
    train.add_argument("--show", action="store_true", help="print the settings and exit")

    predict = add_parser("predict", help="classify images", parents=[model, device])
    predict.set_defaults(function="predict:main")
    predict.add_argument("paths", nargs="+", help="images or directories; - reads paths from stdin")
    predict.add_argument("--csv", type=_parse_path, metavar="FILE", help="write the predictions")
    predict.add_argument("--maps", type=_parse_path, metavar="DIR", help="write heatmap overlays")
    predict.add_argument("--masks", type=_parse_path, metavar="DIR", help="write binary masks")
    predict.add_argument("--regions", type=_parse_path, metavar="FILE", help="write COCO boxes")
    predict.add_argument("--top", type=_parse_count, default=1, help="classes to list per image")
    predict.add_argument("--to-label", action="store_true", help="sort by decreasing uncertainty")

    serve = add_parser("serve", help="classify images over HTTP", parents=[model, device])
    serve.set_defaults(function="serve:main")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback requires a token")
    serve.add_argument("--port", type=int, default=8000, help="0 selects a free one")
    serve.add_argument("--token-file", type=_parse_path, help="overrides $SALNET_TOKEN")
    add_limit = partial(serve.add_argument, type=_parse_count, metavar="N")
    add_limit("--queue-size", default=32, help="requests in progress (default: %(default)s)")
    add_limit("--max-megabytes", default=64, help="of a body (default: %(default)s)")
    add_limit("--max-megapixels", default=64, help="of an image (default: %(default)s)")
    add_limit("--upload-timeout", default=30, help="in seconds (default: %(default)s)")

    evaluate = add_parser("evaluate", help="test on labelled images", parents=[model, data, device])
    evaluate.set_defaults(function="evaluate:main")
    evaluate.add_argument("--json", type=_parse_path, metavar="FILE", help="write the metrics")
    evaluate.add_argument("--report", type=_parse_path, metavar="FILE.html", help="write the page")
    evaluate.add_argument("--csv", type=_parse_path, metavar="FILE", help="write the predictions")
    evaluate.add_argument("--compare", type=_parse_path, metavar="OLD_MODEL", help="list changes")

    add = add_parser("add", help="extend an NBNN or anomaly model", parents=[model, device, output])
    add.set_defaults(function="model_commands:add_images")
    add.add_argument("directory", type=_parse_path, help="with a subdirectory for each class")

    threshold = add_parser("threshold", help="set the decision threshold", parents=[model, output])
    threshold.set_defaults(function="model_commands:set_threshold")
    calibrate = add_parser(
        "calibrate", help="refit the threshold on new parts", parents=[model, data, device, output]
    )
    calibrate.set_defaults(function="model_commands:calibrate_model")
    for command in (calibrate, threshold):
        target = command.add_mutually_exclusive_group(required=command is threshold)
        target.add_argument("--recall", type=float, help="the fraction of defects to flag")
        target.add_argument("--false-alarm-rate", type=float, help="that of normal images")
    target.add_argument("--value", type=float, help="the threshold itself")
    threshold.add_argument("--label", help="with --value: the one class to move, if multi-label")

    export = add_parser("export", help="write a model as one ONNX file", parents=[model])
    export.set_defaults(function="model_commands:export_model")
    export.add_argument("file", type=_parse_path, metavar="FILE.onnx")
    export.add_argument("--size", type=_parse_count, nargs=2, metavar=("H", "W"), help="of inputs")

    cache = add_parser("cache", help="show the feature cache's path and size")
    cache.set_defaults(function="cache:main")
    cache.add_argument("--clear", action="store_true", help="empty the cache")
    return parser


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Run the command `argv`, and return its exit status. `owns_process` is for `run_process`."""
    parser = _build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    if "overrides" in arguments and not any(word.startswith("-") for word in unparsed):
        arguments.overrides += unparsed  # argparse leaves those that follow an option
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be in any one encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    warnings.filterwarnings("ignore", module="PIL")  # damaged metadata is harmless here
    status = 1
    try:
        if owns_process:
            atexit.register(lambda: os._exit(status))  # runs after the handlers of later imports
            gc.disable()  # imports create a million permanent objects, which it need not traverse
        from salnet.utils.devices import wrap_out_of_memory_errors  # imports torch

        function = pkgutil.resolve_name(f"salnet.cli.{arguments.function}")
        if owns_process:
            from PIL import Image

            Image.MAX_IMAGE_PIXELS = None  # salnet checks its own limit
            gc.freeze()
            gc.enable()
        status = wrap_out_of_memory_errors()(function)(arguments) or 0
    except (SalnetError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = 130
    return status


def run_process(argv: Sequence[str] | None = None) -> NoReturn:
    """Run `main(argv)` as a whole process, which then skips the interpreter's slow teardown."""
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # idle OpenMP threads would starve other jobs
    sys.exit(main(argv, owns_process=True))
