"""Error, calibration and time of the Shapley estimators, against shap and captum at equal budgets."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import shap
import torch
from captum.attr import KernelShap
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.svm import SVR

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

Function = Callable[[np.ndarray], np.ndarray]
OURS = ("leverage", "regression", "monte_carlo", "sample_reuse")


@dataclass(frozen=True)
class Config:
    models: list[str]
    columns: list[int]
    calls_per_column: list[int]
    rows: int
    seed: int


@dataclass(frozen=True)
class Score:
    error: float
    seconds: float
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


def score(explain: Callable[..., np.ndarray], pairs: np.ndarray, truth: np.ndarray, budget: int) -> Score:
    """Explain one row a call, each with its own baseline and seed. Errors are squared, and relative to the truth."""
    results, times = [], []
    for seed, (x, baseline) in enumerate(pairs):
        began = time.process_time()
        results.append(explain(x, baseline, budget, seed))
        times.append(time.process_time() - began)
    values, errors = np.stack(results, 1)
    size = np.square(truth).sum(1)
    return Score(
        error=float(np.mean(np.square(values - truth).sum(1) / size)),
        seconds=float(np.median(times)),
        claimed_error=float(np.mean(np.square(errors).sum(1) / size)),
        coverage=float(np.mean(np.abs(values - truth) <= 1.96 * errors + 1e-12)),
    )


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    explainers = {name: partial(ours, name) for name in OURS} | {"shap": with_shap, "captum": with_captum}
    cases = {}
    for name in config.models:
        for d in config.columns:
            rng = np.random.default_rng(config.seed)
            f, pairs = make_model(name, d, rng), rng.normal(size=(config.rows, 2, d))
            truth = np.stack([clr.explain.shapley(f, *pair, method="exact").values for pair in pairs])
            for budget in (d * calls for calls in config.calls_per_column):
                cases[name, d, budget] = {
                    label: score(partial(explain, f), pairs, truth, budget) for label, explain in explainers.items()
                }
    report(cases)


def report(cases: dict[tuple[str, int, int], dict[str, Score]]) -> None:
    case = ["model", "d", "calls"]
    errors, times, calibration = [], [], []
    for key, scores in cases.items():
        leverage, peers = scores["leverage"], (scores["shap"], scores["captum"])
        errors.append([*key, *(s.error for s in scores.values()), *(leverage.error / peer.error for peer in peers)])
        times.append([*key, *(1e3 * s.seconds for s in (leverage, *peers)), leverage.seconds / peers[0].seconds])
        own = [scores[name] for name in OURS]
        calibration.append([*key, *(f"{(s.claimed_error / s.error) ** 0.5:.2f}, {s.coverage:.0%}" for s in own)])
    print("Squared error, relative to the squared length of the exact values\n")
    print_table([*case, *OURS, "shap", "captum", "leverage / shap", "leverage / captum"], errors)
    print("Standard error over actual error, and the share of values within 1.96 standard errors\n")
    print_table([*case, *OURS], calibration)
    print("Milliseconds for one row, with the model's own time\n")
    print_table([*case, "leverage", "shap", "captum", "leverage / shap"], times)


if __name__ == "__main__":
    with one_thread():
        main()
