"""A search holds its own settings, and the released keywords, attributes and stored names lead to it."""

import copy

import pytest
import torch

import torch_clr as clr
from tests.test_column_search import usual
from torch_clr.pipeline import ColumnSearch, PaperSearch

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
Module, COLUMNS = clr.ConditionalLinearRegression, clr.Columns(4)


def test_the_keywords_build_the_search():
    assert repr(Module(0.4, 3, max_terms=2, radius=9.0)) == repr(
        Module(0.4, search=PaperSearch(3, max_terms=2, radius=9.0))
    )
    short, long = Module(0.4, columns=COLUMNS, max_terms=1), Module(0.4, search=ColumnSearch(COLUMNS, max_terms=1))
    assert repr(short) == repr(long)
    assert torch.equal(short(*usual(100)[:3]).weights, long(*usual(100)[:3]).weights)


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({}, {"ListRegression", "GreedyCover", "Refit"}),
        ({"list_regression": False}, {"GreedyCover", "Refit"}),
        ({"columns": COLUMNS}, set()),
        ({"columns": COLUMNS, "max_levels": 2}, {"ListRegression"}),
    ],
)
def test_only_stages_that_run_are_printed(settings, stages):
    text = str(Module(0.4, **settings))
    assert {name for name in ("ListRegression", "GreedyCover", "Refit") if f"{name}(" in text} == stages
    assert "): None" not in text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PaperSearch(list_regression=False, radius=3.0), "radius would have no effect"),
        (lambda: PaperSearch(solver="cvxpylayers", starts=["term_fits"]), "solver would have no effect"),
        (lambda: ColumnSearch(COLUMNS, beta=0.1, list_regression=clr.ListRegression()), "beta would have no effect"),
        (lambda: ColumnSearch(COLUMNS, term_limit=5), "ColumnSearch got an unexpected keyword argument 'term_limit'"),
        (lambda: Module(0.4, k=2, search=PaperSearch()), "k would have no effect beside search="),
        (lambda: Module(0.4, search="paper"), "search must be"),
        (lambda: Module(0.4, max_term=2), "^ConditionalLinearRegression .* 'max_term'. Did you mean 'max_terms'"),
    ],
)
def test_a_setting_without_effect_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("name", ["term_limit", "max_list_terms", "max_levels"])
def test_a_released_keyword_without_effect_is_warned_of(name):
    with pytest.warns(clr.FitWarning, match=f"{name} had no effect") as caught:
        Module(0.4, columns=COLUMNS, list_regression=False, **{name: 1})
    assert caught[0].filename == __file__


def test_released_attributes_read_and_set_the_searchs_own():
    model = Module(0.4, columns=COLUMNS)
    assert (model.k, model.max_terms, model.objective, model.sketch, model.polishing) == (3, 4, "error", None, None)
    model.max_candidates, model.objective = 2, "gain"
    assert (model.search.max_candidates, model.search.objective.compares_equations) == (2, True)
    assert (Module(0.4).columns, Module(0.4).max_terms, Module(0.4).policy) == (None, None, clr.SearchPolicy())
    with pytest.warns(clr.FitWarning, match="setting cover had no effect"):
        model.cover = clr.PaperCover()


def test_parameters_keep_their_released_names_within_a_network():
    network = torch.nn.Sequential(Module(0.4, spectral_bound=torch.nn.Parameter(torch.tensor(2.0))))
    name = "0.list_regression.spectral_bound"
    assert list(network.state_dict()) == list(dict(network.named_parameters())) == [name]
    twin = copy.deepcopy(network)
    twin.load_state_dict({name: torch.tensor(5.0)})
    assert (twin.get_parameter(name).item(), network.get_parameter(name).item()) == (5, 2)


def test_negative_costs_are_refused_on_real_columns():
    class Bounded(clr.equations.LeastSquares):
        def costs(self, prediction, z):
            return -torch.exp(-(prediction - z).square())

    with pytest.raises(ValueError, match=r"at least 0, but Bounded\.costs gave"):
        Module(0.4, columns=COLUMNS, equation=Bounded())(*usual(100)[:3])
