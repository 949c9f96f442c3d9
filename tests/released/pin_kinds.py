"""Store every kind of object, model and table that a release from 12cca6d on makes, with what each of them does.

With that release first on the path, after `pin.py`: `python tests/released/pin_kinds.py tests/released/COMMIT`.
"""

import contextlib
import dataclasses
import io
import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torch_clr as clr
from torch_clr.cli import main

COLUMNS = clr.Columns(["age", "town", "day"], {"town": ["Graz", "Linz", "Wels"]}, dates={"day": False})

ESTIMATORS = {
    "log": {"mu": 0.3, "scale": "log", "folds": 2},
    "sparse": {"mu": 0.3, "max_predictors": 2, "objective": "gain", "outside": "nan"},
    "confirmed": {"mu": 0.4, "confirm": 0.3, "resamples": 2},
    "within": {"within": 150.0, "reliability": 0.6, "confidence": 0.8},
    "segments": {"mu": 0.2, "n_segments": 3, "folds": 2, "regress_on": ["area", "distance", "district", "lift"]},
    "given": {
        "mu": 0.1,
        "condition": "(district in {'campus', 'station'} and listed > '2024-03-01') or area is missing",
        "folds": 2,
    },
}

# For each table: the flags that read it, and those that only `fit` takes.
COMMANDS = {
    "hash.csv": ([], ["--target", "y", "--regress-on", "#a", "--condition-on", "#a", "b", "--folds", "2"]),
    "flats.csv": ([], ["--target", "rent", "--log", "--segments", "2", "--mu", "0.3", "--folds", "2"]),
    "comma.csv": (["--missing", "-"], ["--target", "Preis", "--text", "Zone", "--where", "Zone != '02'", "--quick"]),
    "codes.csv": ([], ["--target", "y", "--where", "code == 1 or day > '2024-02-20'", "--mu", "0.2", "--quick"]),
    "bare.txt": (["--names", "p", "q", "r"], ["--target", "r", "--weight", "q", "--quick"]),
    "zoned.csv": ([], ["--target", "y", "--where", "at > '2024-03-02 02:00:00'", "--mu", "0.2", "--quick"]),
    "typed.parquet": ([], ["--target", "rent", "--where", "lift == True and district != 'campus'", "--mu", "0.1"]),
}


def one_rule(*arguments, kind=clr.ConditionalRegressor, **settings):
    """Return an estimator of one rule with the defaults that the releases had. The early ones have no `select`."""
    defaults = {"outside": "global"} | ({"select": False} if "select" in kind().get_params() else {})
    return kind(*arguments, **defaults | settings)


def flats(seed, rows=300):
    frame = clr.datasets.rentals(rows=rows, seed=seed)
    frame["listed"] = np.datetime64("2024-01-01") + np.arange(rows) * 7 % 365
    frame.loc[::17, "area"] = np.nan
    return frame, frame.pop("rent")


def people(rows=160):
    """`x` as `COLUMNS` describes it, `y` with a column of ones, and `z`."""
    random = np.random.default_rng(1)
    x = np.column_stack([random.integers(18, 80, rows), random.integers(0, 3, rows), 19_700 + np.arange(rows)]) * 1.0
    y = np.column_stack([random.normal(size=(rows, 2)), np.ones(rows)])
    holds = (x[:, 0] > 35) & (x[:, 1] != 1)
    z = np.where(holds, y @ [2.0, -1.0, 0.5], 0) + random.normal(size=rows) * np.where(holds, 0.1, 3)
    x[::23, 0] = np.nan
    return tuple(map(torch.from_numpy, (x, y, z)))


def attributes():
    data = clr.datasets.planted(rows=160, attributes=3, dim=2, n_terms=2)
    return data.x, data.y, data.z


def groups():
    data = clr.datasets.planted_groups(groups=16, rows=12, dim=2, shares=(0.5,))
    return data.group, data.y, data.z


def condition():
    split = clr.Split
    return clr.Condition(
        [[split(0, ">", 35), split(1, "in", (0, 2))], [split(0, "missing"), split(2, "<=", 19_800)]], COLUMNS
    )


def equations():
    made = clr.equations
    return {
        "least_squares": made.LeastSquares(),
        "ridge": made.Ridge(2.0),
        "sparse": made.Sparse(1),
        "huber": made.Huber(delta=1.5, rounds=2),
        "quantile": made.Quantile(0.7),
    }


def searches():
    """Modules that search, each with its rows. A later release may find better rules than the stored ones."""
    module, made = clr.ConditionalLinearRegression, clr.equations
    policy = clr.SearchPolicy(bins=16, smoothing=False)
    staged = clr.ListRegression(clr.solvers.StructuredSolver(tolerance=1e-6), max_levels=1, decompositions=3)
    return {
        "error": (module(0.4, columns=COLUMNS, max_candidates=2), people),
        "gain": (module(0.4, 2, columns=COLUMNS, objective="gain", equation=made.Ridge(), policy=policy), people),
        "own_fits": (module(0.4, columns=COLUMNS, max_terms=1, equation=made.Sparse(1), list_regression=False), people),
        "boolean_gain": (module(0.4, objective="gain", starts=["term_fits"]), attributes),
        "polished": (
            module(0.5, polishing=clr.Polishing(max_points=3), list_regression=staged, refit=clr.Refit(3)),
            attributes,
        ),
        "grouped": (clr.GroupedRegression(0.4, max_equations=2), groups),
    }


def layers():
    """New layers, each with its rows."""
    layer = clr.ConditionalLinear
    return {
        "columns": (layer(COLUMNS, 2, 0.4, warmup=2, memory=96), people),
        "boolean": (layer(3, 2, 0.45, warmup=2, memory=96, equation=clr.equations.LeastSquares()), attributes),
        "unsized": (layer(None, 2, 0.45, warmup=2, memory=96), attributes),
        "given": (layer(COLUMNS, 2, 0.4, condition=condition(), search_every=None, memory=96), people),
    }


def train(layer, x, y, z):
    for rows in torch.arange(len(x)).chunk(4):
        layer.train()(x[rows], y[rows, :2], z[rows])
    return layer


def layer_answers(layer, x, y, z):
    out = layer.eval()(x[:20], y[:20, :2], z[:20])
    return {"condition": layer.condition, "weights": layer.weights, "intercept": layer.intercept, "out": out}


def estimator_answers(estimator):
    new = flats(1, 14)[0]
    answers = {name: getattr(estimator, name)(new) for name in ("predict", "segment_of", "explain")}
    answers["unusual"] = estimator.unusual(new) & estimator.covers(new)
    if estimator.figures_ is not None:
        answers["predict_interval"] = estimator.predict_interval(new)
    if estimator.stability_ is not None:
        answers["cover_frequency"] = estimator.cover_frequency(new)
    names = ["rules_", "global_fit_", "figures_", "stability_", "certificate_", "predictor_names_", "condition_"]
    return answers | {name: getattr(estimator, name) for name in names} | {"candidates": len(estimator.candidates_)}


def command(*words):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        assert main([str(word) for word in words]) == 0
    return printed.getvalue()


def command_answers(model, table):
    rows = json.loads(command("predict", model, table, "--json", *COMMANDS[table.name][0]))
    return {name: [row[name] for row in rows] for name in ("prediction", "prediction_low", "covered")}


def _call_served(module):
    return module(*module.coding.tensors(flats(1, 14)[0]))


def _call_result(result):
    x, y, _ = people(30)
    return result, result.covers(x), result.best.to_module()(x, y)


def _call_sdp(stage):
    return stage(clr.Rows.of(*attributes()).losses(clr.Terms.up_to(3, 1)), 1.0).weights


# What a user does with each kind of object. An object that is not listed is only looked at.
USES = {
    "columns": lambda each: (each.names, each.categorical, each.decode(1, 2.0), each.decode(2, 19_701.0)),
    "condition": lambda each: (each, each(people(30)[0]), each.named(), each == condition()),
    "terms": lambda each: each(attributes()[0][:5]),
    "rows": lambda each: each.losses(clr.Terms.up_to(3, 1)),
    "coding": lambda each: (each.tensors(flats(1, 5)[0]), each.predictor_names, each.columns.names),
    "served": _call_served,
    "served_log": _call_served,
    "gated": lambda each: each(*people(30)[:2]),
    "result": _call_result,
    "grouped_result": lambda each: (each, each.assign(*groups())),
    "evaluation": lambda each: (each, bool(each.summary()), bool(json.dumps(each.to_dict()))),
    "srht": lambda each: each(people(16)[1]),
    "row_sampling": lambda each: each(people(16)[1]),
    "sdp": _call_sdp,
    "cvxpylayers": lambda each: (each.tolerance, each.max_entries),
    **{f"equation_{name}": lambda each: each(*people()[1:], torch.ones(160).double()) for name in equations()},
}


def objects(estimators):
    x, y, z = people()
    search, grouped = searches()["error"][0], searches()["grouped"][0]
    result, rows = search(x, y, z), clr.Rows.of(*attributes())
    new, confirmed = flats(1, 60), estimators["confirmed"]
    return {f"equation_{name}": equation for name, equation in equations().items()} | {
        "columns": COLUMNS,
        "condition": condition(),
        "split": clr.Split(1, "not in", (0, 2)),
        "terms": clr.Terms.up_to(3, 2),
        "rows": rows,
        "losses": rows.losses(clr.Terms.up_to(3, 1)),
        "status": clr.Status.SCREENED | clr.Status.MU_RAISED,
        "policy": clr.SearchPolicy(bins=16),
        "coding": clr.tabular.Coding.of(flats(0)[0], regress_on=["area", "district", "listed"]),
        "served": estimators["segments"].to_module(),
        "served_log": estimators["log"].to_module(),
        "gated": result.best.to_module(),
        "result": result,
        "candidate": result.best,
        "grouped_result": grouped(*groups()),
        "layer_output": train(layers()["given"][0], x, y, z).eval()(x[:9], y[:9, :2], z[:9]),
        "evaluation": estimators["log"].evaluate(*new, within=0.1),
        "held_out": confirmed.held_out_[:9],
        "rule": confirmed.rules_[0],
        "disjunction": estimators["given"].condition_,
        "figures": confirmed.figures_,
        "stability": confirmed.stability_,
        "certificate": estimators["within"].certificate_,
        "explanation": clr.explain.shapley(lambda rows: rows.prod(-1), y[:2], y[2]),
        "srht": clr.sketch.SRHT(16, 4, seed=3),
        "row_sampling": clr.sketch.RowSampling(16, 4, seed=3),
        "sdp": clr.SoftRegressionSDP(),
        "cvxpylayers": clr.solvers.CvxpyLayersSolver(),
        "planted": clr.datasets.planted(rows=12, attributes=3, dim=2, n_terms=2),
    }


def _write_tables(folder):
    random = np.random.default_rng(2)
    a, b = random.uniform(0, 10, 60).round(2), random.integers(1, 60, 60)
    y = (np.where(b > 25, 2 * a + 1, random.normal(10, 6, 60)) + random.normal(0, 0.1, 60)).round(2)
    days = pd.date_range("2024-01-13", periods=60)
    frame, rent = flats(2, 120)
    pd.DataFrame({"#a": a, "b": b, "y": y}).to_csv(folder / "hash.csv", index=False)
    frame.assign(rent=rent).to_csv(folder / "flats.csv", index=False)
    frame.assign(rent=rent).astype({"district": "category"}).to_parquet(folder / "typed.parquet")
    german = pd.DataFrame({"Fläche": np.where(b % 11, a, np.nan), "Zone": [f"0{n % 3}" for n in b], "Preis": y})
    german.to_csv(folder / "comma.csv", index=False, sep=";", decimal=",", na_rep="-")
    codes = {"code": np.resize(["01", "1", "1.0", "2", "3"], 60), "day": days.strftime("%d/%m/%Y"), "a": a, "y": y}
    pd.DataFrame(codes).to_csv(folder / "codes.csv", index=False)
    pd.DataFrame({"p": a, "q": b, "r": y}).to_csv(folder / "bare.txt", index=False, header=False, sep=" ")
    hours = pd.date_range("2024-03-01", periods=60, freq="h", tz="Europe/Vienna")
    pd.DataFrame({"at": hours, "a": a, "y": y}).to_csv(folder / "zoned.csv", index=False)


# Fields that hold the library's own working state, which a later release may lay out as it likes.
_INNER = {"model", "schema", "domain", "regression_list", "terms"}


def described(thing):
    """`thing` as JSON values. A record becomes its public attributes, and a condition its text."""
    if type(thing).__name__ in ("Condition", "Disjunction"):
        return {"text": str(thing)}
    if dataclasses.is_dataclass(thing):
        names = [field.name for field in dataclasses.fields(thing) if field.name not in _INNER and field.name[0] != "_"]
        return {"attributes": {name: described(getattr(thing, name)) for name in names}}
    if isinstance(thing, dict):
        return {"items": {str(key): described(value) for key, value in thing.items()}}
    if isinstance(thing, list | tuple):
        return [described(each) for each in thing]
    return thing.tolist() if hasattr(thing, "tolist") else thing


def store(folder):
    (folder / "tables").mkdir()
    _write_tables(folder / "tables")
    answers, things = {}, {}
    for name, (reading, fitting) in COMMANDS.items():
        table, model = folder / "tables" / name, folder / "tables" / f"{name}.json"
        command("fit", table, "--out", model, *reading, *fitting)
        answers[f"command {name}"] = command_answers(model, table)
    estimators = {name: one_rule(**settings).fit(*flats(0)) for name, settings in ESTIMATORS.items()}
    for name, estimator in estimators.items():
        estimator.save(folder / f"{name}.model.json")
        things[f"estimator {name}"], answers[f"estimator {name}"] = estimator, estimator_answers(estimator)
    for name, (layer, rows) in layers().items():
        things[f"layer {name}"], answers[f"layer {name}"] = train(layer, *rows()), layer_answers(layer, *rows())
    things |= {f"search {name}": search for name, (search, _) in searches().items()}
    things["unfitted"] = one_rule(0.3, scale="log", max_predictors=1)
    for name, thing in objects(estimators).items():
        things[name], answers[name] = thing, USES.get(name, lambda each: each)(thing)
    states = {name: thing.state_dict() for name, thing in things.items() if isinstance(thing, torch.nn.Module)}
    torch.save(states, folder / "kinds.pt")
    # Each is pickled alone, so that one that no longer opens fails only its own test.
    (folder / "kinds.pickle").write_bytes(pickle.dumps({name: pickle.dumps(each) for name, each in things.items()}))
    lines = (f"{json.dumps(name)}: {json.dumps(described(each))}" for name, each in answers.items())
    (folder / "kinds.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", clr.FitWarning)
    store(Path(sys.argv[1]))
