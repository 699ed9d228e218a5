"""Exporting a whole model to one ONNX file, by tracing its differentiable path."""

import copy
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from salnet import __version__
from salnet.features.cells import Levels, Size
from salnet.features.encoding import encode_differentiably
from salnet.methods.explanation import CellExplanation
from salnet.model.classifier import Classifier
from salnet.model.serialization import get_model_config
from salnet.utils.errors import SalnetError
from salnet.utils.files import check_writable, write_atomically
from salnet.utils.imports import isolate_imports

with suppress(ImportError), isolate_imports():  # `export` reports a missing package
    import onnx
    import onnxruntime
    import onnxscript

_OPSET = 20
_MAX_WEIGHT_BYTES = 2**31 - 2**26  # a protocol buffer holds 2 GB
# An alarm is a difference of two scores, and a map does not average over cells.
_TOLERANCES = {"scores": 0.02, "probabilities": 0.05, "maps": 0.1, "alarm": 0.04}
_OUTPUTS = [*_TOLERANCES, "flagged", "verdict", "defect_class", "ood_score"]


def export(
    model: Classifier, path: str | os.PathLike[str], size: Sequence[int] | None = None
) -> Size | None:
    """Write the whole model as one ONNX file, if ONNX Runtime reproduces torch's outputs with it.

    The input `images` is uint8 RGB [B, 3, H, W]. The outputs are `scores` [B, K], `probabilities`
    [B, K], `maps` [B, K, h, w] and, if the model has an alarm, `alarm`, `flagged`, `verdict`,
    `defect_class` and `ood_score`, each [B].

    Args:
        model: from `salnet.fit` or `salnet.load`, fine-tuned or not.
        path: the file to write. Only an ONNX file is replaced.
        size: H and W. None is dynamic if the features allow it, else the median training size.

    Returns:
        The H and W that the file takes, or None if it takes any.

    Example:
        >>> salnet.export(model, "model.onnx")  # doctest: +SKIP
        (48, 64)
    """
    if not isinstance(model, Classifier) or not isinstance(path, str | os.PathLike):
        raise SalnetError("model must come from salnet.fit or salnet.load, and path be a path.")
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise SalnetError(
            f"Export needs the package {missing[0]}. Install salnet's onnx extra: "
            "pip install '.[onnx]' in its checkout, or './cpu[onnx]' for the CPU-only install."
        )
    path, size = Path(path).expanduser(), _select_size(model, size)
    check_writable(path)
    if path.exists() and not _is_replaceable(path):
        raise SalnetError(f"{path} exists and is not an ONNX file. Choose another name.")
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > _MAX_WEIGHT_BYTES:
        raise SalnetError("The model is too large for one ONNX file, which holds 2 GB.")
    with _isolate_exporter(), torch.inference_mode(False), torch.no_grad():
        module = _ExportModule(copy.deepcopy(model).cpu().float()).eval().requires_grad_(False)
        proto = _fold_constants(_trace(module, size))
        onnx.helper.set_model_props(proto, _build_metadata(model, size))
        content = proto.SerializeToString()
        _verify_outputs(module, content, size)
    write_atomically(path, content)
    return size


class _ExportModule(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model
        self.output_names = _OUTPUTS if model.decision.has_alarm else _OUTPUTS[:3]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.compute_outputs(self.model.forward_features(images))

    def compute_outputs(self, cells: Levels) -> list[Tensor]:
        explanation, decision = self.model.explain_cells(cells), self.model.decision
        assert isinstance(explanation, CellExplanation)
        scores = explanation.scores
        outputs = [scores, decision.compute_probabilities(scores), explanation.compute_class_maps()]
        if decision.has_alarm:
            (alarm, defect), flagged = decision.find_best_defects(scores), decision.flagged(scores)
            ood_scores = self.model.compute_ood_scores(cells)
            ood_scores = torch.zeros_like(alarm) if ood_scores is None else ood_scores
            verdict = torch.where(ood_scores > 1, 2, flagged.long())
            outputs += [alarm, flagged, verdict, torch.where(verdict == 1, defect, -1), ood_scores]
        return outputs


def _select_size(model: Classifier, size: Sequence[int] | None) -> Size | None:
    if size is None and model.extractor.supports_dynamic_size and model.extractor.roi.mask is None:
        return None
    match model.extractor.typical_size if size is None else size:
        case [Integral(), Integral()] as lengths if min(lengths) > 0:
            model.extractor.roi.check_size(selected := (int(lengths[0]), int(lengths[1])))
            return selected
    raise SalnetError(f"This model needs size=(height, width), or --size H W; got {size!r}.")


def _is_replaceable(path: Path) -> bool:
    with suppress(Exception):  # protobuf's DecodeError, or an unreadable file
        if path.is_file() and (file_size := path.stat().st_size) < 2**31:
            return not file_size or bool(onnx.load_model_from_string(path.read_bytes()).graph.node)
    return False


def _trace(module: _ExportModule, size: Size | None) -> "onnx.ModelProto":
    axes = {0: "batch"} if size else {0: "batch", 2: "height", 3: "width"}
    max_side = module.model.extractor.max_side
    example = torch.zeros(2, 3, *(size or (4 * max_side + 21, 5 * max_side + 7)), dtype=torch.uint8)
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)]
    try:
        program = torch.export.export(module, (example,), dynamic_shapes=shapes, strict=False)
        onnx_program = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=module.output_names,
            dynamic_shapes=[axes],
            opset_version=_OPSET,
            custom_translation_table={round: _translate_round},
            optimize=False,  # ONNX Runtime folds more constants, and faster
            verbose=False,
        )
    except SalnetError:
        raise
    except Exception as error:  # such as a timm network with an operator that ONNX lacks
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SalnetError(f"torch cannot export this model to ONNX: {reason}") from error
    assert onnx_program is not None
    return onnx_program.model_proto


def _translate_round(size: "onnxscript.FLOAT", digits: None = None) -> object:
    return onnxscript.opset20.Cast(onnxscript.opset20.Round(size), to=onnx.TensorProto.INT64)


def _fold_constants(proto: "onnx.ModelProto") -> "onnx.ModelProto":
    options = onnxruntime.SessionOptions()
    # The basic level emits only standard operators, and nothing specific to this processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = os.path.join(directory, "folded.onnx")
        _create_session(proto.SerializeToString(), options)
        proto = onnx.load(options.optimized_model_filepath)
    graph = proto.graph
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        element.ClearField("metadata_props")  # stack traces, with local paths
    graph.ClearField("value_info")
    proto.ClearField("opset_import")
    proto.opset_import.add(version=_OPSET)
    proto.producer_name, proto.producer_version = "salnet", __version__
    return proto


def _build_metadata(model: Classifier, size: Size | None) -> dict[str, str]:
    decision = model.decision
    values = {
        "classes": model.classes,
        "verdicts": ["pass", "fail", "invalid"],
        "background": model.background,
        "threshold": float(decision.threshold) if decision.has_alarm else None,
        "class_thresholds": decision.thresholds.tolist() if decision.multilabel else None,
        "calibrated": not decision.slope.isnan() and not model.is_calibration_stale,
        "colour_range": model.head.colour_range.tolist(),
        "size": size,
        "settings": get_model_config(model),
    }
    return {key: json.dumps(value) for key, value in values.items()}


def _verify_outputs(module: _ExportModule, content: bytes, size: Size | None) -> None:
    """Compare with eager float32, at batch and image sizes other than the traced ones."""
    session = _create_session(content, onnxruntime.SessionOptions())
    extractor, generator = module.model.extractor, torch.Generator().manual_seed(0)
    large_size = 3 * extractor.max_side + 5, 4 * extractor.max_side + 30
    small_size = extractor.max_side // 3, extractor.max_side // 4
    for batch_size, image_size in ((1, size or large_size), (3, size or small_size)):
        images = torch.zeros(batch_size, 3, *image_size)
        for resolution in (3, 12, 48, 192):  # noise at every scale, with some sharp edges
            noise = torch.randn(batch_size, 3, resolution, resolution, generator=generator)
            images += F.interpolate(
                noise, image_size, mode="nearest" if resolution == 12 else "bilinear"
            )
        images = (128 + 35 * images).clamp(0, 255).byte()
        references = module.compute_outputs(encode_differentiably(extractor, list(images / 255)))
        outputs = session.run(None, {"images": images.numpy()})
        for name, actual, expected in zip(_TOLERANCES, outputs, references, strict=False):
            error = float((torch.tensor(actual) - expected).abs().max())
            if not error <= _TOLERANCES[name] * max(1, float(expected.abs().max())):
                raise SalnetError(
                    f"The exported {name} differ from torch's by {error:.3g}, so no file was "
                    "written. Try newer releases of onnxscript and onnxruntime."
                )


def _create_session(
    content: bytes, options: "onnxruntime.SessionOptions"
) -> "onnxruntime.InferenceSession":
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no other common base class
        raise SalnetError(f"ONNX Runtime cannot run this model: {error}") from error


@contextmanager
def _isolate_exporter() -> Iterator[None]:
    """Silence warnings about the exporter's internals, and revert its lazy imports' effects."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with isolate_imports(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)
