"""The solvers, against scikit-learn and against autograd through the head."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from planting import CPU, TensorCells, plant_classes, train_method
from sklearn.svm import LinearSVC

from salnet import SaliencyLatentSVM, SolverSettings
from salnet.methods.svm.active_set import ActiveSet
from salnet.methods.svm.latent_svm import encode_one_vs_rest
from salnet.methods.svm.lbfgs import minimize_batch
from salnet.methods.svm.objective import Hyperparameters, Problem, Solution
from salnet.methods.svm.saliency import project_to_simplex
from salnet.methods.svm.solver import Solver
from salnet.methods.svm.stochastic import StochasticSolver
from salnet.methods.svm.store import CellStore, MemoryBudget
from salnet.utils.distributed import DistributedContext

every_form = pytest.mark.parametrize(
    ("shared", "constraint"), [(s, c) for s in (False, True) for c in ("none", "simplex")]
)
EXACT = SolverSettings(tolerance=1e-7)


def build_problem(bags, labels, shared=False, constraint="none", budget=None, size=None, **options):
    shape = len(bags), size or len(bags[0]), bags[0].shape[1]
    store = CellStore(shape, shared, budget or MemoryBudget(CPU), DistributedContext())
    targets = encode_one_vs_rest(labels, int(labels.max()) + 1)
    return Problem(store.extend(bags), targets, targets.abs(), constraint, **options)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_solve_linear_equals_scikit_learn(shared, bias):
    cells, labels = plant_classes(150, [0, 1], 3, 4)
    cells += 0.3
    problem = build_problem(cells, labels, shared, has_bias=bias)
    solution = Solver(SolverSettings(tolerance=1e-8)).solve_linear(problem, Hyperparameters(0.5))
    # A large intercept_scaling removes liblinear's penalty on the bias.
    reference = LinearSVC(C=0.5, dual=False, tol=1e-10, fit_intercept=bias, intercept_scaling=100)
    reference.fit(cells.sum(1) if shared else cells.flatten(1), labels)
    assert solution.weight.flatten(1).numpy() == pytest.approx(reference.coef_, abs=5e-3)
    assert solution.bias.numpy() == pytest.approx(reference.intercept_, abs=1e-2)


@pytest.mark.parametrize("C", [0.1, 10])
def test_solve_linear_with_hinge_reaches_liblinear_objective(C):
    cells, labels = plant_classes(90, [0], 3, 12)
    problem, params = build_problem(cells, labels, loss="hinge", has_bias=False), Hyperparameters(C)
    actual = problem.compute_objective(
        Solver(SolverSettings()).solve_linear(problem, params), params
    )
    reference = LinearSVC(C=C, loss="hinge", tol=1e-6, fit_intercept=False, max_iter=10**6)
    weight = torch.from_numpy(reference.fit(cells.flatten(1), labels).coef_).float()
    slack = (1 - problem.targets * (cells.flatten(1) @ weight.T)).relu()
    expected = 0.5 * weight.square().sum(1) + C * slack.sum(0)
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    ("symmetric", "side_length", "feature_count"),
    [(False, 1, 80), (False, 3, 80), (True, 2, 80), (True, 3, 80), (True, 3, 16_000)],
)  # the last is large enough to be stored in bfloat16
def test_linear_svm_in_gram_basis_equals_scikit_learn(
    symmetric, side_length, feature_count, tmp_path
):
    features = torch.rand(30, side_length**2, feature_count) * (3.2 / feature_count) ** 0.5
    features[1] = features[4]
    cells, labels = TensorCells(features, False, lambda x: x.flip(-1)), torch.arange(30) % 3
    options = {"C": 2, "lam": math.inf, "symmetric": symmetric, "solver": EXACT}
    head, *_ = train_method(cells, labels, tmp_path, **options)
    mirrored = features.unflatten(1, (side_length, -1)).flip(2, 3).flatten(1, 2)
    inputs = ((features + mirrored) / 2 if symmetric else features).flatten(1).double()
    inputs = (inputs - inputs.mean(0)).numpy()  # which only changes the bias
    reference = LinearSVC(C=2, dual=False, tol=1e-7, intercept_scaling=100).fit(inputs, labels)
    expected = reference.decision_function(inputs)
    assert head(cells.get_batch()).numpy() == pytest.approx(expected, abs=0.03)


def test_cross_validate_on_many_classes_equals_scikit_learn(tmp_path):
    labels = torch.arange(150) % 25
    cells = TensorCells(torch.randn(150, 1, 25) + 3 * torch.eye(25)[labels, None], False)
    _, search, _ = train_method(cells, labels, tmp_path, C=0.05, solver=EXACT)
    for mask in search.labels.fold_masks:
        reference = LinearSVC(C=0.05, dual=False, tol=1e-7, intercept_scaling=100)
        reference.fit(cells.features[~mask, 0].double(), labels[~mask])
        expected = reference.decision_function(cells.features[mask, 0])
        assert search.oof_scores[mask].numpy() == pytest.approx(expected, abs=0.01)


def test_solve_linear_in_column_groups_equals_one_group():
    cells, labels = torch.randn(140, 1, 6), torch.arange(140) % 70
    problems = [build_problem(cells, labels, has_many_classes=flag) for flag in (False, True)]
    assert problems[1].max_columns < 70 < problems[0].max_columns
    solutions = [Solver(EXACT).solve_linear(problem, Hyperparameters(0.5)) for problem in problems]
    torch.testing.assert_close(*solutions, atol=5e-3, rtol=0)


def test_stochastic_solver_nearly_reaches_lbfgs_objective():
    problem = build_problem(*plant_classes(240, [2, 5, 7], 4), True, loss="hinge", has_bias=False)
    params = Hyperparameters(0.05, 0.5, 0.5)
    solvers = Solver(SolverSettings()), StochasticSolver(SolverSettings(steps=80))
    start = solvers[0].solve_linear(problem, params)
    ends = [solver.solve_approximately(problem, start, params) for solver in solvers]
    before, lbfgs, stochastic = (problem.compute_objective(s, params).sum() for s in (start, *ends))
    assert before - stochastic > 0.8 * (before - lbfgs) > 0


@every_form
@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_evaluate_equals_autograd(shared, constraint, loss):
    cells, labels = plant_classes(40, [0], 3, 5)
    head = SaliencyLatentSVM(5, 12, 3, 0.4, shared, constraint)
    with torch.no_grad():
        head.weight.normal_(std=0.6)
        head.generic_saliency.uniform_(0.5, 1.5)
        head.bias.fill_(-3)  # so that many negatives are skipped
    head.project_()
    objective = head.loss(head(cells), labels, C=2, gamma=3, kind=loss)
    objective.backward()
    problem = build_problem(cells, labels, shared, constraint, loss=loss)
    solution, params = Solution.from_head(head, CPU), Hyperparameters(2, 0.4, 3)
    value, gradient = problem.evaluate(solution, params)
    generic_gradient = problem.evaluate(solution, params, for_generic=True)[1].generic
    actual = value.sum(), gradient.weight, gradient.bias, generic_gradient
    expected = objective, head.weight.grad, head.bias.grad, head.generic_saliency.grad
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def plant_bags(count, max_size):
    cells, labels = plant_classes(count, range(max_size // 2), 6, max_size)
    return [bag[: torch.randint(max_size // 2, max_size + 1, ())] for bag in cells], labels


def build_bag_problem(bags, labels, size, multiple_instance):
    scales = torch.tensor([len(bag) / size for bag in bags]) if multiple_instance else None
    return build_problem(bags, labels, True, "simplex", size=size, lam_scales=scales)


@given(st.integers(0, 9999), st.integers(4, 40), st.sampled_from([0.5, 30]), st.booleans())
def test_evaluate_on_unequal_bags_equals_autograd(seed, size, support, multiple_instance):
    torch.manual_seed(seed)
    (bags, labels), lam = plant_bags(12, 20), support / size**2
    head = SaliencyLatentSVM(size, 12, 3, lam, True, "simplex", multiple_instance)
    objective = head.loss(head(bags), labels, C=2, gamma=math.inf)
    objective.backward()
    problem = build_bag_problem(bags, labels, size, multiple_instance)
    value, gradient = problem.evaluate(Solution.from_head(head, CPU), Hyperparameters(2, lam))
    actual, expected = (value.sum(), gradient.weight), (objective, head.weight.grad)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_evaluate_applies_mask_to_positives_only():
    cells, labels = plant_classes(30, [0], 5)
    excluded = (torch.arange(16) >= 4).expand(30, -1)
    head = SaliencyLatentSVM(16, 12, 3, 0.01, True, "simplex").requires_grad_(False)
    head.weight.normal_()
    problem = build_problem(cells, labels, True, "simplex", excluded=excluded)
    response, mask = head.response(cells), (problem.targets > 0)[..., None] & excluded[:, None]
    saliency = project_to_simplex(1 + response.masked_fill(mask, -1e4) / 0.02)
    scores = (saliency * response - 0.01 * (saliency - 1) ** 2).sum(2)
    value = problem.compute_objective(Solution.from_head(head, CPU), Hyperparameters(1, 0.01))
    torch.testing.assert_close(value.sum(), head.loss(scores, labels, 1), rtol=1e-4, atol=0)


def run_rounds(cells, labels, shared, constraint, params, round_count):
    problem, solver = build_problem(cells, labels, shared, constraint), Solver(SolverSettings())
    solution = solver.solve_linear(problem, params)
    history = [float(problem.compute_objective(solution, params).sum())]
    for _ in range(round_count):
        solution, values = solver.run_round(problem, solution, params)
        history += [float(value.sum()) for value in values.values()]
    head = SaliencyLatentSVM(*cells.shape[1:], 3, params.lam, shared, constraint)
    solution.copy_to(head)
    return head, history


@every_form
def test_run_round_never_raises_head_loss(shared, constraint):
    cells, labels = plant_classes(120, [2, 5, 7], 4)
    head, history = run_rounds(
        cells, labels, shared, constraint, Hyperparameters(0.05, 0.2, 0.5), 4
    )
    assert len(history) == 9
    assert all(later <= earlier * (1 + 1e-6) for earlier, later in pairwise(history))
    assert history[-1] < 0.9 * history[0]
    assert head.loss(head(cells), labels, 0.05, 0.5).item() == pytest.approx(history[-1], rel=1e-4)


@pytest.mark.parametrize("constraint", ["none", "simplex"])
def test_run_round_moves_generic_map_to_informative_cells(constraint):
    cells, labels = plant_classes(300, [3, 9], 5)
    head, _ = run_rounds(cells, labels, True, constraint, Hyperparameters(0.05, 1.0, 0.1), 8)
    assert head.generic_saliency.topk(2).indices.sort().values.tolist() == [[3, 9]] * 3
    if constraint == "simplex":
        assert head.generic_saliency.min() >= 0
        torch.testing.assert_close(head.generic_saliency.sum(1), torch.full((3,), 16.0))


def test_fit_stops_once_objective_converges(tmp_path):
    cells, labels = plant_classes(60, [2], 4, 4)
    options = {"C": 0.5, "lam": 1, "gamma": 1, "solver": SolverSettings(rounds=12)}
    *_, method = train_method(TensorCells(cells, False), labels, tmp_path, **options)
    _, history = run_rounds(cells, labels, False, "none", Hyperparameters(0.5, 1, 1), 12)
    assert len(method.objective["map"]) < len(history)
    assert method.objective["map"][-1] == pytest.approx(history[-1], rel=0.01)


@pytest.mark.parametrize(("support", "multiple_instance"), [(0.5, False), (4, True)])
def test_active_set_reaches_stationary_point_of_full_problem(support, multiple_instance):
    problem = build_bag_problem(*plant_bags(45, 600), 500, multiple_instance)
    params = Hyperparameters(1 / 500**2, support / 500**2)
    solver = Solver(SolverSettings(steps=30, tolerance=1e-6))
    start = end = solver.solve_linear(problem, params)
    for _ in range(6):
        end, _ = solver.run_round(problem, end, params)
    active_set = ActiveSet(problem, params.lam)
    active_set.update(end)
    reduced = active_set.build_problem()
    assert reduced.store.sizes.max() < 150
    reduced_value, reduced_gradient = reduced.evaluate(end, params)
    value, gradient = problem.evaluate(end, params)
    torch.testing.assert_close(reduced_value, value, rtol=1e-3, atol=0)
    initial_norm = problem.evaluate(start, params)[1].weight.norm()
    assert (reduced_gradient.weight - gradient.weight).norm() < 1e-3 * initial_norm
    assert gradient.weight.norm() < 0.05 * initial_norm


@pytest.mark.parametrize("shared", [False, True])
def test_cell_store_spilled_to_disk_gives_same_solution(shared, tmp_path):
    cells, labels = plant_classes(300, [0], 4, feature_count=1000)  # stored in bfloat16
    solver, weights = Solver(SolverSettings(uniform_steps=5)), []
    for free_bytes in (1 << 30, 0):
        budget = MemoryBudget(CPU, tmp_path)
        budget.free_bytes = free_bytes
        problem = build_problem(cells, labels, shared, budget=budget)
        weights.append(solver.solve_linear(problem, Hyperparameters(0.1)).weight)
    assert torch.equal(*weights)
    assert not list(tmp_path.iterdir())


def test_minimize_batch_solves_differently_scaled_rows():
    curvature = torch.logspace(-1, 3, 5)[:, None] * torch.linspace(1, 20, 8)
    expected = torch.randn(5, 8)

    def evaluate(point):
        error = point - expected
        return 1e-3 + (curvature * error**2).sum(1), 2 * curvature * error

    point, _ = minimize_batch(evaluate, torch.zeros(5, 8), 200, 1e-7)
    torch.testing.assert_close(point, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("shared", "shape"), [(False, (16, 1000)), (True, (576, 768))])
@pytest.mark.parametrize("class_count", [102, 10_000])
def test_split_columns_bounds_accelerator_memory(shared, shape, class_count):
    image_count, column_count = 30 * class_count, 3 * class_count
    budget = MemoryBudget(torch.device("meta"))
    store = CellStore((image_count, *shape), shared, budget, DistributedContext())
    targets = torch.empty(image_count, column_count, device="meta")
    weight = targets.new_empty(column_count, 1 if shared else shape[0], shape[1])
    solution = Solution(weight, weight[..., 0], weight[:, 0, 0])
    parts = [part for _, part in Problem(store, targets, targets).split_columns(solution)]
    assert sum(len(part.bias) for part in parts) == column_count
    assert 20 * parts[0].weight.nbytes < 2 << 30  # L-BFGS's copies
    assert 8 * 4 * len(parts[0].bias) * store.chunk_size * shape[0] <= 2 << 30  # the responses
