"""`salnet predict`, on paths from its arguments or from standard input."""

import codecs
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import cast

from salnet.cli.map_files import write_maps
from salnet.cli.model_commands import check_output_file, load_model
from salnet.data.scanning import MAP_SUFFIX, format_excluded_files, scan_directory
from salnet.features.encoding import select_kernels
from salnet.model.classifier import STALE_CALIBRATION_MESSAGE
from salnet.report.coco import CocoRegions
from salnet.report.overlays import describe_verdict
from salnet.report.predictions import Row, format_prediction_csv, get_rank_columns, get_verdict
from salnet.serving.predictor import REJECTION, Prediction, Predictor
from salnet.utils.errors import ImageError, SalnetError
from salnet.utils.files import check_writable, write_atomically
from salnet.utils.progress import console, error_console, print_lines, track_progress

_MAX_LINE_BYTES = 1 << 16  # longer than any path
_DRIFT_WINDOW = 100_000


def main(arguments: Namespace) -> int:
    """Run `salnet predict`, and return 1 if any image was unreadable."""
    is_stream = "-" in arguments.paths
    needs_all_images = arguments.csv or arguments.regions or arguments.to_label
    if is_stream and (arguments.paths[1:] or needs_all_images):
        raise SalnetError("- cannot be combined with other paths, --csv, --regions or --to-label.")
    explains = any([arguments.maps, arguments.masks, arguments.regions])
    predictor = load_predictor(arguments, _DRIFT_WINDOW, explains, arguments.top)
    for directory in filter(None, [arguments.maps, arguments.masks]):
        check_writable(directory / ".png")
    if is_stream:
        error_count = _predict_stream(predictor, arguments)
    else:
        names = [str(path) for name in arguments.paths for path in _list_images(name)]
        with select_kernels(predictor.model.extractor, len(names)):
            error_count = _predict_files(predictor, names, arguments)
    print_lines(predictor.drift.format_warnings(), error_console)
    return int(error_count > 0)


def load_predictor(arguments: Namespace, drift_window: int, explains: bool, top: int) -> Predictor:
    """Load `arguments.model` as a `Predictor`, with a warning if its calibration is stale."""
    model = load_model(arguments)
    if model.is_calibration_stale:
        error_console.print(f"Warning: {STALE_CALIBRATION_MESSAGE}")
    return Predictor(model, drift_window, explains, top)


def _predict_stream(predictor: Predictor, arguments: Namespace) -> int:
    error_count = 0
    try:
        for names in read_available_lines(cast(BufferedReader, sys.stdin.buffer)):
            for row, _ in _predict_paths(predictor, names, arguments, low_latency=True):
                error_count += "error" in row
                print(_format_json(row), flush=True)
    except BrokenPipeError:  # the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return error_count


def _predict_files(predictor: Predictor, names: list[str], arguments: Namespace) -> int:
    check_output_file(arguments.csv, "--csv")
    check_output_file(arguments.regions, "--regions")
    if arguments.csv and arguments.csv == arguments.regions:
        raise SalnetError(f"--csv and --regions both name {arguments.csv}. Give two files.")
    model, results = predictor.model, _predict_paths(predictor, names, arguments)
    if is_deferred := arguments.csv or arguments.to_label:  # otherwise the rows show the progress
        results = track_progress(results, "Predicting", len(names))
    rows, coco = [], CocoRegions(model.classes, model.background)
    for index, (row, prediction) in enumerate(results):
        rows.append(row)
        if prediction is None:
            error_console.print(f"Error: {row['error']}")
            row |= dict.fromkeys(get_rank_columns(1))
        elif not is_deferred:
            console.print(_format_line(row, predictor))
        if prediction and arguments.to_label:
            row["uncertainty"] = float(model.decision.compute_uncertainty(prediction.scores))
        if prediction and arguments.regions:
            coco.add(index, names[index], prediction.size, prediction.find_regions())
    rows.sort(key=lambda row: -float(row.get("uncertainty") or 0))
    if arguments.csv:
        write_atomically(arguments.csv, format_prediction_csv(rows))
        console.print(f"Wrote {len(rows)} rows to {arguments.csv}")
    elif is_deferred:
        print_lines(_format_line(row, predictor) for row in rows if "error" not in row)
    if arguments.regions:
        write_atomically(arguments.regions, coco.to_json())
    if error_count := sum("error" in row for row in rows):
        error_console.print(f"{error_count} of {len(rows)} images could not be read.")
    return error_count


def _predict_paths(
    predictor: Predictor, names: list[str], arguments: Namespace, low_latency: bool = False
) -> Iterator[tuple[Row, Prediction | None]]:
    """Yield each path's row, once its overlay and mask are written. An error has no prediction."""
    remaining_names = iter(names)
    rejection = REJECTION if predictor.model.decision.has_alarm else {}
    for batch in predictor.predict(list(map(_resolve_file, names)), low_latency):
        try:
            _write_images([result for result in batch if isinstance(result, Prediction)], arguments)
        except ImageError as error:  # a file changed before its overlay was drawn
            batch = [error for _ in batch]
        for result, name in zip(batch, remaining_names, strict=False):
            if isinstance(result, Prediction):
                yield {"path": name, **result.row}, result
            else:
                yield {"path": name, **rejection, "error": str(result)}, None


def _resolve_file(name: str) -> Path | ImageError:
    path = Path(name if "\0" in name else os.path.expanduser(name))
    is_file = os.path.isfile(path)  # a decoder would block on a pipe
    return path if is_file else ImageError(f"{name}: there is no such regular file.")


def _write_images(predictions: list[Prediction], arguments: Namespace) -> None:
    """Write the overlays and masks that `arguments` request, and add their paths to the rows."""
    sources = [cast(Path, prediction.source) for prediction in predictions]
    for column, directory, suffix, render in (
        ("map", arguments.maps, MAP_SUFFIX, Prediction.render_overlay),
        ("mask", arguments.masks, ".png", Prediction.render_mask),
    ):
        if directory:
            renderers = [partial(render, prediction) for prediction in predictions]
            paths = write_maps(renderers, sources, directory, suffix)
            for prediction, path in zip(predictions, paths, strict=True):
                prediction.row[column] = str(path)


def _list_images(name: str) -> list[Path]:
    if not os.path.isdir(path := Path(os.path.expanduser(name))):
        return [path]
    images, excluded_files, _ = scan_directory(path)
    print_lines(format_excluded_files(excluded_files), error_console)
    if not images:
        raise SalnetError(f"There are no images in {path}.")
    return images


def read_available_lines(stream: BufferedReader) -> Iterator[list[str]]:
    """Yield the non-blank lines that each read of `stream` completes."""
    remainder, chunk = b"", b"start"
    while chunk:
        chunk = stream.read1(_MAX_LINE_BYTES)
        *lines, remainder = (remainder[:_MAX_LINE_BYTES] + (chunk or b"\n")).split(b"\n")
        lines = [line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for line in lines]
        encoding = sys.getfilesystemencoding()
        yield [line.decode(encoding, "surrogateescape") for line in lines if line.strip()]


def _format_line(row: Row, predictor: Predictor) -> str:
    model, fields = predictor.model, [row["path"]]
    if verdict := get_verdict(row):
        fields += describe_verdict(verdict, float(model.decision.threshold))
    # Beside a verdict, the best class would read as a second one.
    for rank in range(predictor.top if model.background is None or predictor.top > 1 else 0):
        name, score, probability = (row[column] for column in get_rank_columns(rank + 1))
        fields += [name, f"{score:.2f}", *([] if probability is None else [f"{probability:.0%}"])]
    return "  ".join(map(str, fields))


def _format_json(row: Row) -> str:
    record = dict(row)
    for column, value in row.items():
        if isinstance(value, str):  # strict parsers refuse the surrogates of undecodable bytes
            record[column] = value.encode(errors="backslashreplace").decode()
    return json.dumps(record)
