"""Error, calibration and time of the Shapley estimators, against shap and captum at equal budgets."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import shap
import torch
from captum.attr import KernelShap
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.svm import SVR

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table, seconds

Function = Callable[[np.ndarray], np.ndarray]
Case = tuple[str, int, int]
OURS = ("leverage", "regression", "monte_carlo", "sample_reuse")


@dataclass(frozen=True)
class Config:
    models: list[str]
    columns: list[int]
    calls_per_column: list[int]
    rows: int
    exact_columns: list[int]
    seed: int


@dataclass(frozen=True)
class Score:
    error: float
    seconds: float
    model_seconds: float
    first_seconds: float
    claimed_error: float
    coverage: float


def make_model(name: str, d: int, rng: np.random.Generator) -> Function:
    """A model of d standard normal columns, in which every column matters."""
    if name in ("relu_network", "tanh_network"):
        activation = np.tanh if name == "tanh_network" else partial(np.maximum, 0)
        first, second, last = (rng.normal(size=shape) / shape[0] ** 0.5 for shape in [(d, 64), (64, 64), (64,)])
        return lambda x: activation(activation(x @ first) @ second) @ last
    if name == "maximum":
        return lambda x: x.max(1)
    x = rng.normal(size=(300, d))
    target = x[:, 0] * x[:, 1] * x[:, 2] + 2 * np.sin(x @ rng.normal(size=d) / d**0.5)
    regressors = {"boosted_trees": GradientBoostingRegressor(max_depth=5, random_state=0), "kernel_machine": SVR()}
    return regressors[name].fit(x, target).predict


def ours(method: str, f: Function, x: np.ndarray, baseline: np.ndarray, budget: int, seed: int) -> np.ndarray:
    result = clr.explain.shapley(f, x, baseline, method, budget, seed)  # type: ignore[arg-type]
    return np.stack([result.values, result.standard_errors])


def with_shap(f: Function, x: np.ndarray, baseline: np.ndarray, budget: int, seed: int) -> np.ndarray:
    np.random.seed(seed)
    # shap does not count its calls at the row and at the baseline.
    values = shap.KernelExplainer(f, baseline[None]).shap_values(x, nsamples=budget - 2, l1_reg=False, silent=True)
    return np.stack([values, np.full_like(values, np.nan)])


def with_captum(f: Function, x: np.ndarray, baseline: np.ndarray, budget: int, seed: int) -> np.ndarray:
    torch.manual_seed(seed)
    explainer = KernelShap(lambda rows: torch.from_numpy(f(rows.numpy())))
    row, base = torch.from_numpy(x[None]), torch.from_numpy(baseline[None])
    values = explainer.attribute(row, base, n_samples=budget, perturbations_per_eval=budget)[0].numpy()
    return np.stack([values, np.full_like(values, np.nan)])


def score(explain: Callable[..., np.ndarray], f: Function, pairs: np.ndarray, truth: np.ndarray, budget: int) -> Score:
    """Explain one row a call, each with its own baseline and seed. Errors are squared, and relative to the truth."""
    results: list[np.ndarray] = []
    times, model_times = [], np.zeros(len(pairs))

    def timed(rows: np.ndarray) -> np.ndarray:
        began = time.process_time()
        outputs = f(rows)
        model_times[len(results)] += time.process_time() - began
        return outputs

    for seed, (x, baseline) in enumerate(pairs):
        began = time.process_time()
        results.append(explain(timed, x, baseline, budget, seed))
        times.append(time.process_time() - began)
    values, errors = np.stack(results, 1)
    size = np.square(truth).sum(1)
    return Score(
        error=float(np.mean(np.square(values - truth).sum(1) / size)),
        seconds=float(np.median(times)),
        model_seconds=float(np.median(model_times)),
        first_seconds=times[0],
        claimed_error=float(np.mean(np.square(errors).sum(1) / size)),
        coverage=float(np.mean(np.abs(values - truth) <= 1.96 * errors + 1e-12)),
    )


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    explainers = {name: partial(ours, name) for name in OURS} | {"shap": with_shap, "captum": with_captum}
    cases, batched = {}, {}
    for name in config.models:
        for d in config.columns:
            rng = np.random.default_rng(config.seed)
            f, pairs = make_model(name, d, rng), rng.normal(size=(config.rows, 2, d))
            truth = np.stack([clr.explain.shapley(f, x, baseline, "exact").values for x, baseline in pairs])
            for budget in (d * calls for calls in config.calls_per_column):
                cases[name, d, budget] = {
                    label: score(explain, f, pairs, truth, budget) for label, explain in explainers.items()
                }
                batch = f, pairs[:, 0], pairs[0, 1], budget, config.seed
                own, peer = (seconds(partial(explainers[label], *batch), 1, False) for label in ("leverage", "shap"))
                batched[name, d, budget] = own / peer
    report(cases, batched)
    print("Exact values of a conditional linear model with four terms of three literals, for 100 rows\n")
    times = {d: exact_seconds(d, config.seed) for d in config.exact_columns}
    print_table(["predictors", "ms", "µs a predictor"], [[d, 1e3 * t, 1e6 * t / d] for d, t in times.items()])


def exact_seconds(d: int, seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.rand(101, 12, generator=generator) < 0.5, torch.randn(101, d, generator=generator)
    condition = clr.Condition([(column + place, True) for place in range(3)] for column in range(0, 12, 3))
    candidate = clr.Candidate(condition, y[0], torch.zeros(()), torch.ones(()), y[0])
    return seconds(partial(clr.explain.candidate_shapley, candidate, x[1:], y[1:], x[:1], y[:1]))


def report(cases: dict[Case, dict[str, Score]], batched: dict[Case, float]) -> None:
    case = ["model", "d", "calls"]
    errors, times, calibration = [], [], []
    for key, scores in cases.items():
        leverage, peers = scores["leverage"], (scores["shap"], scores["captum"])
        errors.append([*key, *(s.error for s in scores.values()), *(leverage.error / peer.error for peer in peers)])
        spans = [leverage.model_seconds, leverage.first_seconds, *(s.seconds for s in (leverage, *peers))]
        times.append([*key, *(1e3 * span for span in spans), leverage.seconds / peers[0].seconds, batched[key]])
        own = [scores[name] for name in OURS]
        calibration.append([*key, *(f"{(s.claimed_error / s.error) ** 0.5:.2f}, {s.coverage:.0%}" for s in own)])
    print("Squared error, relative to the squared length of the exact values\n")
    print_table([*case, *OURS, "shap", "captum", "leverage / shap", "leverage / captum"], with_mean(errors, 8))
    print("Standard error over actual error, and the share of values within 1.96 standard errors\n")
    print_table([*case, *OURS], calibration)
    print("Milliseconds for one row. The first call with a new d and budget also balances the sample\n")
    labels = ["model alone", "first call", "leverage", "shap", "captum", "leverage / shap", "all rows in one call"]
    print_table([*case, *labels], with_mean(times, 2))


def with_mean(table: list[list[Any]], columns: int) -> list[list[Any]]:
    """Add a row with the geometric mean of the last few columns."""
    means = np.exp(np.log([row[-columns:] for row in table]).mean(0)).tolist()
    return [*table, ["geometric mean", *[""] * (len(table[0]) - columns - 1), *means]]


if __name__ == "__main__":
    with one_thread():
        main()
