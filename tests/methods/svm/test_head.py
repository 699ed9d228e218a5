"""`SaliencyLatentSVM` as a PyTorch module."""

import copy
import io
import math
import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, run_python
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from salnet import SaliencyLatentSVM, SalnetError
from salnet.methods.svm.saliency import compute_score_bound, project_to_simplex

every_constraint = pytest.mark.parametrize("constraint", ["none", "simplex"])
every_form = pytest.mark.parametrize(
    ("shared", "constraint"), [(s, c) for s in (False, True) for c in ("none", "simplex")]
)


def build_random_head(shared, constraint, lam=0.3, multiple_instance=False):
    head = SaliencyLatentSVM(6, 5, 3, lam, shared, constraint, multiple_instance)
    for parameter in head.parameters():
        parameter.data += torch.rand_like(parameter) - 0.5
    head.project_()
    return head


@every_form
@pytest.mark.parametrize("lam", [0.05, 20])
def test_saliency_equals_numerical_maximizer(shared, constraint, lam):
    head = build_random_head(shared, constraint, lam).double().requires_grad_(False)
    cells = torch.randn(2, 6, 5, dtype=torch.float64)
    simplex = {
        "bounds": [(0, None)] * 6,
        "constraints": {"type": "eq", "fun": lambda s: sum(s) - 6},
    }
    for image, label in np.ndindex(2, 3):
        response = (cells[image] * head.weight[label]).sum(1).numpy()
        generic = head.generic_saliency[label].numpy()
        expected = minimize(
            lambda s, a=response, g=generic: lam * ((s - g) ** 2).sum() - s @ a,
            np.ones(6),
            method="SLSQP",
            tol=1e-13,
            **(simplex if constraint == "simplex" else {}),
        )
        assert head.saliency(cells)[image, label].numpy() == pytest.approx(expected.x, abs=1e-3)
        score = float(head.bias[label]) - expected.fun
        assert head(cells)[image, label] == pytest.approx(score, abs=1e-6)


@given(st.integers(0, 9999), st.integers(1, 700), st.floats(-3, 5), st.sampled_from([1, 3, 7]))
def test_project_to_simplex_equals_sorting_algorithm(seed, size, log_scale, power):
    values = torch.randn(4, size, generator=torch.manual_seed(seed)) ** power * 10**log_scale
    values[0] = values[0].round()  # ties
    descending = values.double().sort(descending=True).values
    threshold = ((descending.cumsum(1) - size) / torch.arange(1, size + 1)).amax(1, keepdim=True)
    actual = project_to_simplex(values).double()
    torch.testing.assert_close(actual, (values - threshold).relu(), atol=1e-5 * size, rtol=0)


@every_form
@given(seed=st.integers(0, 9999), log_lam=st.floats(-3, 3))
def test_compute_score_bound_is_never_below_score(shared, constraint, seed, log_lam):
    torch.manual_seed(seed)
    head, cells = build_random_head(shared, constraint, 10**log_lam), torch.randn(8, 6, 5)
    bound = compute_score_bound(head.response(cells), head.generic_saliency, head.lam, constraint)
    assert (head(cells) <= bound + head.bias + 1e-4 * (1 + bound.abs())).all()


@pytest.mark.parametrize(
    ("lam", "pool"), [(1e-7, torch.amax), (1e6, torch.mean), (math.inf, torch.mean)]
)
def test_forward_spans_max_and_average_pooling(lam, pool):
    head, cells = SaliencyLatentSVM(9, 4, 2, lam, True, "simplex"), torch.randn(3, 9, 4)
    expected = 9 * pool(cells @ head.weight[:, 0].T, 1)
    torch.testing.assert_close(head(cells), expected, atol=1e-4, rtol=0)


@every_form
def test_gradients_reach_input_and_parameters(shared, constraint):
    head = build_random_head(shared, constraint).double()
    names, values = zip(*head.named_parameters(), strict=True)
    cells = torch.randn(2, 6, 5, dtype=torch.float64, requires_grad=True)

    def compute_scores(cells, *values):
        return torch.func.functional_call(head, dict(zip(names, values, strict=True)), cells)

    assert torch.autograd.gradcheck(compute_scores, (cells, *values), fast_mode=True)
    assert torch.autograd.gradcheck(head.saliency, cells, fast_mode=True)


@every_form
def test_forward_in_other_modes_and_dtypes(shared, constraint):
    head, cells = build_random_head(shared, constraint), torch.randn(4, 6, 5)
    expected = head(cells).detach()
    with torch.inference_mode():
        torch.testing.assert_close(head(cells), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(head(cells), expected, atol=0.2, rtol=0.03)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        scores = copy.deepcopy(head).to(dtype)(cells.to(dtype))
        assert scores.dtype == dtype
        torch.testing.assert_close(scores.float(), expected, atol=0.2, rtol=0.03)
    assert head(cells[:0]).shape == (0, 3)


@pytest.mark.parametrize("form", [(False, "none"), (True, "simplex", 0.3, True)])
def test_compile_has_no_graph_break_and_follows_load_state_dict(form):
    source, cells = build_random_head(*form), torch.randn(4, 6, 5)
    head = SaliencyLatentSVM(6, 5, 3, 9.0, source.shared_weights)
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    compiled(cells)
    compiled.load_state_dict(torch.compile(source).state_dict())
    torch.testing.assert_close(compiled(cells), source(cells))


@pytest.mark.parametrize("form", [(False, "none"), (True, "simplex", 0.3, True)])
def test_export_accepts_any_batch_size(form, tmp_path):
    head, cells = build_random_head(*form).eval(), torch.randn(7, 6, 5)
    program = torch.export.export(head, (cells[:2],), dynamic_shapes=[{0: torch.export.Dim("B")}])
    torch.testing.assert_close(program.module()(cells), head(cells))
    torch.onnx.export(program, f=tmp_path / "head.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx")
    (scores,) = session.run(None, {"cells": cells.numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), head(cells), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", [("simplex", 1e-9, True), ("simplex", 0.1), ("none", math.inf)])
def test_load_state_dict_restores_lam_and_form(form, dtype):
    source, file = build_random_head(True, *form).to(dtype), io.BytesIO()
    other_constraint = "none" if source.constraint == "simplex" else "simplex"
    head = SaliencyLatentSVM(6, 5, 3, 10.0, True, other_constraint).to(dtype)
    torch.save(torch.nn.Sequential(source).state_dict(), file)
    torch.nn.Sequential(head).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    cells = torch.randn(4, 6, 5)
    assert repr(head) == repr(source)
    assert head.lam == source.lam
    assert torch.equal(head(cells), source(cells))


@every_constraint
@pytest.mark.parametrize("multiple_instance", [False, True])
@given(seed=st.integers(0, 9999), count=st.integers(1, 12), extra=st.integers(1, 5))
def test_forward_ignores_padding(constraint, multiple_instance, seed, count, extra):
    torch.manual_seed(seed)
    head = SaliencyLatentSVM(6, 5, 3, 0.3, True, constraint, multiple_instance)
    cells = torch.randn(2, count, 5)
    padded = torch.cat([cells, torch.full((2, extra, 5), math.nan)], 1)
    padding = (torch.arange(count + extra) >= count).expand(2, -1)
    torch.testing.assert_close(head(padded, padding), head(list(cells.numpy())))
    assert not head.saliency(padded, padding)[..., count:].any()
    head(padded, padding).sum().backward()
    assert head.weight.grad.isfinite().all()


@every_constraint
def test_multiple_instance_ignores_order_and_repetition_after_adam(constraint):
    head = SaliencyLatentSVM(6, 5, 2, 0.05, True, constraint, multiple_instance=True)
    optimizer = torch.optim.Adam(head.requires_grad_().parameters(), 0.05)
    cells, labels = torch.randn(20, 6, 5), torch.arange(20) % 2
    cells[:, 0, 0] += 4 * labels  # a position that a generic map would learn
    for _ in range(20):
        optimizer.zero_grad()
        head.loss(head(cells), labels).backward()
        optimizer.step()
        head.project_()
    assert head(cells).argmax(1).eq(labels).float().mean() > 0.8
    for variant in (cells.flip(1), cells.repeat(1, 7, 1)[:, torch.randperm(42)]):
        torch.testing.assert_close(head(variant), head(cells), atol=1e-4, rtol=1e-4)


def test_loss_equals_stated_objective():
    head = build_random_head(False, "none")
    scores, labels = torch.tensor([[2.0, -0.5, 0.0]]), torch.tensor([0])
    penalty = head.weight.square().sum() / 2 + 3 * (head.generic_saliency - 1).square().sum() / 2
    torch.testing.assert_close(head.loss(scores, labels, C=2, gamma=3), penalty + 2 * 1.25)
    table = torch.tensor([[1, 0, 0]])
    torch.testing.assert_close(head.loss(scores, table, 2, 3, "hinge"), penalty + 2 * 1.5)


@pytest.mark.parametrize("arguments", [{"lam": 0}, {"constraint": "max"}, {"multiple_instance": 1}])
def test_constructor_names_invalid_argument(arguments):
    with pytest.raises(SalnetError, match=next(iter(arguments))):
        SaliencyLatentSVM(4, 4, 2, **arguments)


def test_forward_names_expected_shape():
    with pytest.raises(SalnetError, match=r"\[B, 4, 8\], not \[2, 8, 4\]"):
        SaliencyLatentSVM(4, 8, 2)(torch.rand(2, 8, 4))


def test_load_and_predict_import_no_training_library(sift_run):
    script = f"""
import sys, torch, salnet
salnet.SaliencyLatentSVM(4, 3, 2)(torch.randn(1, 4, 3))
salnet.load({str(sift_run)!r})(torch.rand(1, 3, 40, 40))
print(sorted({{"pytorch_lightning", "lightning_fabric", "hydra", "faiss"}} & set(sys.modules)))
"""
    assert run_python("-c", script).stdout.strip() == "[]"


@pytest.mark.parametrize("name", ["finetune", "fit_features"])
def test_example_learns(name):
    assert runpy.run_path(ROOT / "docs" / "examples" / f"{name}.py")["accuracy"] > 0.9
