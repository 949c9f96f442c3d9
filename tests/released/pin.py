"""Store what a release makes, so that later ones can be held to it.

With that release first on the path: `python tests/released/pin.py tests/released/COMMIT`.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import torch_clr as clr


def flats(seed):
    frame = clr.datasets.rentals(rows=240, seed=seed)
    frame["listed"] = np.datetime64("2024-01-01") + np.arange(240) * 7 % 365
    frame.loc[::17, "area"] = np.nan
    return frame, frame.pop("rent")


def tensors():
    data = clr.datasets.planted(rows=300, attributes=3, dim=2, n_terms=2)
    return data.x, data.y, data.z


def arrays():
    x = np.random.default_rng(0).uniform(size=(200, 2))
    return x, x, np.where(x[:, 0] > 0.5, 2 * x[:, 1], np.cos(90 * x[:, 1]))


def modules():
    """One of each module that has state, or stages within it."""
    bound = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    return {
        "module": clr.ConditionalLinearRegression(0.5, max_candidates=3),
        "learned": clr.ConditionalLinearRegression(0.5, cover=clr.PaperCover(), spectral_bound=bound),
        "relaxed": clr.ConditionalLinearRegression(0.5, temperature=0.2, cover=clr.GreedyCover(max_terms=3)),
        "layered": clr.ConditionalLinearRegression(0.5, k=1, solver="cvxpylayers", max_levels=1),
        "thresholds": clr.LearnableThresholds(tensors()[1], cuts=2, softness=0.3),
        "table_search": clr.TableSearch(0.4, k=2, starts=["term_fits"], refits=2, robust=False, selection=False),
    }


def store(folder):
    estimator = clr.ConditionalRegressor(0.25, n_segments=2, outside="global", folds=2, curve=[0.4])
    estimator.set_params(**({"select": False} if "select" in estimator.get_params() else {})).fit(*flats(0))
    estimator.save(folder / "model.json")
    clr.Rows.of(*tensors()).losses(clr.Terms.up_to(3, 2)).save(folder / "losses.npz")
    made = modules()
    result = made["module"](*tensors())
    made["served"] = result.best.to_module()
    torch.save({name: module.state_dict() for name, module in made.items()}, folder / "state_dicts.pt")
    new = flats(1)[0][:12]
    made |= {"estimator": estimator, "result": result, "candidate": result.best}
    made |= {
        "segments": made["table_search"](*arrays()),
        "explanation": estimator.explain(new),
        "sql": estimator.to_sql(),
    }
    for name, thing in made.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
    answers = {
        "conditions": [str(rule.condition) for rule in estimator.rules_],
        "segment_of": estimator.segment_of(new).tolist(),
        "predict": estimator.predict(new).tolist(),
        "predict_interval": np.nan_to_num(estimator.predict_interval(new)).tolist(),
        "shapley": estimator.explain(new).values.tolist(),
        "error": estimator.figures_.error.value,
        "verdict": estimator.figures_.verdict,
        "condition": str(result.best.condition),
        "weights": result.best.weights.tolist(),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
