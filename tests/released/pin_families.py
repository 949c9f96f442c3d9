"""Store what a release from bc82e17 on makes: the four estimators, each family, and every public object.

With that release first on the path, and this repository after it:
`python -c "from tests.released import pin_families; pin_families.store('tests/released/COMMIT', 'RELEASE_ROOT')"`.
"""

import gzip
import io
import json
import pickle
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torch_clr as clr
from tests.released import pin, pin_kinds
from tests.released.pin_kinds import COLUMNS, attributes, condition, described, groups, people


@dataclass(frozen=True)
class Root(clr.families.Family):
    """A family of a user's own, with a field."""

    power: float = 0.5
    name = "root"

    def link(self, z):
        return z**self.power

    def inverse(self, linear):
        return linear.clamp(min=0) ** (1 / self.power)

    def accepts(self, z):
        return z >= 0


class Scaled(clr.equations.Ridge):
    """A fitter of a user's own, with another signature and with state."""

    def __init__(self, factor):
        super().__init__(3.0)
        self.factor = torch.nn.Parameter(torch.tensor(factor, dtype=torch.float64), requires_grad=False)
        self.note = "scaled"

    def forward(self, y, z, weight):
        return self.factor * super().forward(y, z, weight)


class Noted(clr.SegmentedRegressor):
    """An estimator of a user's own, with an argument and a fitted attribute."""

    def __init__(self, note="", max_segments=2):
        super().__init__(max_segments, select=False)
        self.note = note

    def fit(self, X, y):
        self.length_ = len(X)
        return super().fit(X, y)


def table(seed, rows=240):
    """Numbers, categories, a date and missing cells, with each kind of target and an exposure."""
    frame, rent = pin_kinds.flats(seed, rows)
    random = np.random.default_rng(seed)
    frame = frame[["area", "age", "district", "lift", "listed"]].copy()
    frame.loc[3::19, "district"] = None
    area, years = frame["area"].fillna(60).to_numpy(), random.uniform(0.5, 2, rows)
    linear = np.where(frame["lift"], 0.04 * area - 1, 2.5 - 0.03 * area)
    counts = random.poisson(years * np.exp(linear))
    targets = {
        "rent": rent,
        "counts": counts,
        "amounts": random.gamma(20, np.exp(linear) / 20),
        "losses": random.gamma(4 * counts, 0.25),
        "labels": np.where(random.random(rows) < 1 / (1 + np.exp(3 - 3 * linear)), "lets", "waits"),
    }
    return frame, targets | {"events": targets["labels"] == "lets"}, pd.Series(years, name="years")


def new_rows():
    """Usual rows, and then rows far beyond the training range, on either side, and with an unseen category."""
    frame, _, years = table(1, 14)
    frame.loc[8:, "area"] = [1.0, -400.0, 300.0, 5e3, 1e6, np.nan]
    frame.loc[10:, "age"] = [-50, 900, 0, 10**5]
    frame.loc[9:10, "listed"] = np.array(["1990-01-01", "2090-01-01"], "datetime64[s]")
    frame["district"] = frame["district"].astype(object)
    frame.loc[12, "district"] = "moon"
    return frame, years


def estimators():
    """Estimators that are not fitted, each with the name of its target and whether it has an exposure."""
    one, every, made = pin_kinds.one_rule, clr.SegmentedRegressor, clr.equations
    return {
        "one_normal": (one(0.4, select=True, folds=2, outside="rest", curve=[0.6]), "rent", False),
        "one_lognormal": (one(0.4, scale="log", confirm=0.3, resamples=2, outside="nan"), "rent", False),
        "one_within": (one(within=150.0, reliability=0.6, fitter=made.Huber(1.5)), "rent", False),
        "one_poisson": (one(0.3, family="poisson", select=True, objective="gain", n_segments=2), "counts", True),
        "one_binary": (one(0.3, family="binary", condition="lift == True or listed > '2024-09-01'"), "events", False),
        "one_classifier": (one(0.4, kind=clr.ConditionalClassifier, folds=2, max_predictors=2), "labels", False),
        "every_normal": (every(3, folds=2), "rent", False),
        "every_lognormal": (every(2, family="lognormal", extrapolate=True), "rent", False),
        "every_poisson": (every(3, family="poisson", folds=2), "counts", True),
        "every_gamma": (every(2, family="gamma", fitter=made.Select(2, penalty=1.0)), "amounts", False),
        "every_tweedie": (every(2, family=clr.families.Tweedie(1.3), confirm=0.3), "losses", True),
        "every_classifier": (clr.SegmentedClassifier(3, folds=2), "labels", False),
        "own_parts": (one(0.4, family=Root(0.4), fitter=Scaled(1.0)), "rent", False),
        "own_estimator": (Noted("mine"), "rent", False),
    }


def _rates(module, x, y):
    """Call a module for an exposure of 1, which release bc82e17 took for granted."""
    return module(x, y, torch.ones(len(x)).double()) if getattr(module, "needs_exposure", False) else module(x, y)


def estimator_answers(estimator, has_exposure):
    new, years = new_rows()
    exposure = {"exposure": years} if has_exposure else {}
    answers = {name: getattr(estimator, name)(new) for name in ("segment_of", "unusual")}
    answers |= {"predict": estimator.predict(new, **exposure), "explain": estimator.explain(new).values}
    answers["module"] = _rates(estimator.to_rule_model(), *estimator.coding_.tensors(new)).prediction
    if hasattr(estimator, "predict_proba"):
        answers |= {"predict_proba": estimator.predict_proba(new), "classes_": estimator.classes_}
    elif estimator.figures_ is not None:
        answers["predict_interval"] = estimator.predict_interval(new, **exposure)
    answers["holds"] = estimator.rules_[0].condition(new)
    names = ["rules_", "global_fit_", "figures_", "predictor_names_", "stability_", "certificate_"]
    return answers | {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}


def arguments(estimator):
    """The arguments of an estimator. A family or a fitter is given by the name of its class."""
    plain = str | int | float | list | None
    return {
        name: each if isinstance(each, plain) else type(each).__name__ for name, each in estimator.get_params().items()
    }


def far_people():
    x, y, _ = people(12)
    x[6:, 0], y[6:, :2] = 400.0, 50 * y[6:, :2]
    return x, y


def counted_people():
    x, y, z = people()
    return x, y, z.abs().round()


def rule_models():
    """Pairs of a model, and of another of its shape that a `state_dict` turns into the first."""
    weights = torch.tensor([[0.2, -0.1, 0.5], [0.1, 0.3, -1.0], [0.0, 0.1, 0.2]], dtype=torch.float64)
    limits = torch.tensor([[-1.0, 2.0], [-torch.inf, torch.inf], [1.0, 1.0]]).expand(3, 3, 2)
    rules, names = [condition(), "age <= 30"], ["a", "b", "intercept"]

    def pair(weights, family, **settings):
        other = clr.RuleModel(["age > 1"] * 2, torch.ones_like(weights), family, columns=COLUMNS)
        return clr.RuleModel(rules, weights, family, columns=COLUMNS, **settings), other

    soft = pair(weights, "normal")
    soft[0].soften(people()[0], 0.2)
    next(each for each in soft[0].parameters() if each is not soft[0].weights).detach().add_(0.05)
    return {
        "capped": pair(weights, "poisson", limits=limits, ceiling=1.5, predictor_names=names),
        "classes": pair(torch.stack([weights, -weights, weights.flip(0)], -1), "multinomial"),
        "soft": soft,
    }


def rule_model_answers(model):
    return [model.train(mode)(*far_people()) for mode in (True, False)], model.conditions, model.width


def layers():
    layer, settings = clr.ConditionalLinear, {"warmup": 2, "memory": 48}

    def classes():
        x, y, z = people()
        return x, y, (z > 0).double() + (z > 2)

    return {name: pin_kinds.layers()[name] for name in ("boolean", "unsized", "given")} | {
        "soft": (layer(COLUMNS, 2, 0.4, width=0.3, momentum=0.1, max_terms=2, seed=3, **settings), people),
        "poisson": (layer(COLUMNS, 2, 0.4, family="poisson", **settings), counted_people),
        "classes": (layer(COLUMNS, 2, 0.4, family="multinomial", out_features=3, **settings), classes),
    }


def searches():
    """Modules that search, each with its rows. A later release may find better rules than the stored ones."""
    module, made = clr.ConditionalLinearRegression, clr.equations
    bound, alpha = (torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64)) for _ in range(2))
    paper = clr.PaperSearch(cover=clr.PaperCover(), spectral_bound=bound, max_levels=1, beta=0.05)
    listing = clr.ColumnSearch(COLUMNS, 2, max_terms=2, policy=clr.SearchPolicy(bins=16), max_levels=1, beta=0.05)
    return {
        "paper": (module(0.5, search=paper, equation=made.Ridge(alpha), seed=2), attributes),
        "relaxed": (module(0.5, temperature=0.2, max_terms=2, list_regression=False), attributes),
        "polished": pin_kinds.searches()["polished"],
        "listing": (module(0.4, search=listing), people),
        "poisson": (module(0.4, columns=COLUMNS, family="poisson", objective="gain"), counted_people),
        "own": (module(0.4, columns=COLUMNS, equation=Scaled(1.0)), people),
        "segmented": (clr.SegmentedRegression(COLUMNS, 3, max_predictors=1, seed=4), people),
        "grouped": pin_kinds.searches()["grouped"],
    }


def equations():
    made = clr.equations
    return pin_kinds.equations() | {
        "select": made.Select(1, penalty=1.5, extrapolate=True, recentre=False, plain=[0, 2]),
        "guarded": made.GuardedLeastSquares(2),
        "generalised": made.Generalised(made.Ridge(0.5), "poisson", max_steps=50),
        "own": Scaled(2.0),
    }


def families():
    made = clr.families
    plain = [made.Normal, made.LogNormal, made.Binary, made.Multinomial, made.Poisson, made.Gamma]
    return [*(kind() for kind in plain), made.Tweedie(1.2), Root(0.25)]


def _predicted(result):
    return result.to_rule_model()(*far_people()).prediction


def _served(module):
    return _rates(module, *module.coding.tensors(new_rows()[0]))


def _read(*names):
    return lambda each: [getattr(each, name) for name in names]


# What a user does with each kind of object. An object that is not listed is only looked at.
USES = {name: use for name, use in pin_kinds.USES.items() if not name.startswith(("equation", "served"))} | {
    "families": lambda each: [each == families(), [one.inverse(torch.tensor([[0.5, 2.0]]).double()) for one in each]],
    "coding": lambda each: (each.tensors(new_rows()[0]), each.predictor_names, each.columns.names),
    "served": _served,
    "served_log": _served,
    "gated": lambda each: each(*far_people()),
    "result": lambda each: (each, each.covers(far_people()[0]), _predicted(each.best), each.levels),
    "paper_result": lambda each: (each, each.harden(), each.term_weights, each.levels, each[1].best),
    "candidate": lambda each: (each, _predicted(each)),
    "segmentation": lambda each: (each.weights, each.limits, each.coverage, each[1].conditions, _predicted(each[0])),
    "slice": lambda each: (each, each.condition, each.covers(far_people()[0])),
    "table_slice": lambda each: (each, each.covers(new_rows()[0]), each.is_confirmed),
    "rule": lambda each: (each, each.condition(new_rows()[0])),
    "disjunction": lambda each: (each, each(new_rows()[0])),
    "thresholds": lambda each: each(pin.tensors()[1][:4]),
    "table_search": lambda each: [each.mu, each.k, each.max_terms, each.starts, each.robust, each.policy.refits],
    "policy": _read("bins", "refits", "smoothing"),
    "scorer": lambda each: each == [clr.tabular.covered_score],
    "segments": lambda each: [(one.coef, one.intercept, one.covers(pin.arrays()[0][:9])) for one in each[:2]],
    "regression_list": _read("term_weights", "assigned", "levels"),
    **{
        f"equation_{name}": lambda each: [each(*counted_people()[1:], torch.ones(160).double())] for name in equations()
    },
}


def objects(fitted):
    x, y, z = people()
    rows, resamples = clr.Rows.of(*attributes()), torch.stack([torch.ones(160), torch.arange(160) % 3]).double()
    losses, (new, targets, years) = rows.losses(clr.Terms.up_to(3, 1)), table(2, 60)
    result = clr.ConditionalLinearRegression(0.4, columns=COLUMNS, family="poisson", max_candidates=2)(
        *counted_people()
    )
    relaxed = clr.ConditionalLinearRegression(torch.tensor([0.4, 0.5]), 1, temperature=0.2, max_levels=1)
    found = clr.ListRegression(max_levels=1)(losses, 80.0)
    table_search = pin.modules()["table_search"]
    return {f"equation_{name}": equation for name, equation in equations().items()} | {
        "families": families(),
        "columns": COLUMNS,
        "condition": condition(),
        "split": clr.Split(1, "not in", (0, 2)),
        "terms": clr.Terms.up_to(3, 2),
        "rows": rows,
        "losses": losses,
        "status": clr.Status.SCREENED | clr.Status.POOR_LIST,
        "policy": clr.SearchPolicy(bins=16),
        "coding": clr.tabular.Coding.of(table(0)[0], select=True),
        "served": fitted["one_poisson"].to_module(),
        "served_log": fitted["one_lognormal"].to_module(),
        "gated": result.best.to_module(),
        "result": result,
        "paper_result": relaxed(*(each[:40] for each in attributes())),
        "candidate": result.best,
        "segmentation": clr.SegmentedRegression(COLUMNS, 3)(x, y, z, resamples),
        "slice": clr.find_slice(x, z.square(), 0.2, columns=COLUMNS),
        "table_slice": clr.tabular.find_slice(table(0)[0], table(0)[1]["amounts"], 0.2),
        "grouped_result": searches()["grouped"][0](*groups()),
        "rule_output": rule_models()["capped"][0].requires_grad_(False)(*far_people()),
        "layer_output": pin_kinds.train(layers()["given"][0], x, y, z).eval()(x[:9], y[:9, :2], z[:9]),
        "evaluation": fitted["every_poisson"].evaluate(new, targets["counts"], exposure=years),
        "held_out": fitted["one_normal"].held_out_[:9],
        "rule": fitted["one_normal"].rules_[0],
        "disjunction": fitted["one_binary"].condition_,
        "figures": fitted["every_classifier"].figures_,
        "estimate": fitted["every_classifier"].figures_.error,
        "stability": fitted["one_lognormal"].stability_,
        "certificate": fitted["one_within"].certificate_,
        "sql": fitted["every_poisson"].to_sql(),
        "rule_explanation": fitted["every_normal"].explain(new[:2]),
        "explanation": clr.explain.shapley(lambda rows: rows.prod(-1), y[:2], y[2]),
        "srht": clr.sketch.SRHT(16, 4, seed=3),
        "row_sampling": clr.sketch.RowSampling(16, 4, seed=3),
        "thresholds": pin.modules()["thresholds"],
        "table_search": table_search,
        "segments": table_search(*pin.arrays()),
        "sdp": clr.SoftRegressionSDP(),
        "sdp_result": clr.SoftRegressionSDP()(losses, 1.0),
        "regression_list": found,
        "fits": clr.Refit()(clr.GreedyCover(), rows, clr.Terms.up_to(3, 1), found.term_weights[:2], mu=0.5),
        "cvxpylayers": clr.solvers.CvxpyLayersSolver(),
        "solver_result": clr.solvers.SolverResult(y[:1], y[:2], torch.tensor([True])),
        "planted": clr.datasets.planted(rows=12, attributes=3, dim=2, n_terms=2),
        "planted_groups": clr.datasets.planted_groups(groups=4, rows=4, dim=2, shares=(0.5,)),
        "bounds": clr.theory.SpectralBounds(1.0, 2.0, 3.0, 4, 0.5),
        "scorer": [clr.tabular.covered_score],
    }


def manual(root):
    """The Python examples of each page of a release's manual."""
    pages = [root / "README.md", *sorted((root / "docs").rglob("*.md"))]
    blocks = {page: re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8")) for page in pages}
    return "".join(f"#### {page.relative_to(root)}\n{''.join(own)}" for page, own in blocks.items() if own)


def torch_saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def store(folder, root):
    warnings.simplefilter("ignore", clr.FitWarning)
    folder, (frame, targets, years) = Path(folder), table(0)
    folder.mkdir()
    answers, things, fitted = {}, {}, {}
    for name, (estimator, target, has_exposure) in estimators().items():
        fitted[name] = estimator.fit(frame, targets[target], **({"exposure": years} if has_exposure else {}))
        if not name.startswith("own"):
            estimator.save(folder / f"{name}.json")
        things[f"estimator {name}"], answers[f"estimator {name}"] = (
            estimator,
            estimator_answers(estimator, has_exposure),
        )
        answers[f"arguments {name}"] = arguments(estimator)
    for kind in (clr.ConditionalRegressor, clr.ConditionalClassifier, clr.SegmentedRegressor, clr.SegmentedClassifier):
        things[f"unfitted {kind.__name__}"], answers[f"unfitted {kind.__name__}"] = kind(), arguments(kind())
    for name, (layer, rows) in layers().items():
        things[f"layer {name}"] = pin_kinds.train(layer, *rows())
        answers[f"layer {name}"] = pin_kinds.layer_answers(layer, *rows())
    for name, (model, _) in rule_models().items():
        things[f"model {name}"], answers[f"model {name}"] = model, rule_model_answers(model)
    things |= {f"search {name}": search for name, (search, _) in searches().items()}
    for name, thing in objects(fitted).items():
        things[name], answers[name] = thing, USES.get(name, lambda each: each)(thing)
    modules = {name: thing for name, thing in things.items() if isinstance(thing, torch.nn.Module)}
    # Each is pickled alone, so that one that no longer opens fails only its own test.
    stored = {
        "pickles": {name: pickle.dumps(each) for name, each in things.items()},
        "state_dicts": torch_saved({name: module.state_dict() for name, module in modules.items()}),
        "modules": torch_saved({name: modules[name] for name in ("model soft", "layer soft", "served")}),
        "weights_only": torch_saved([condition(), COLUMNS, *families()[:-1]]),
    }
    (folder / "objects.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))
    recorded = json.dumps({name: described(each) for name, each in answers.items()})
    (folder / "answers.json.gz").write_bytes(gzip.compress(recorded.encode(), mtime=0))
    (folder / "manual.txt").write_text(manual(Path(root)), encoding="utf-8")
