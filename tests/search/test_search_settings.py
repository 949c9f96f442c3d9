"""A search holds its own settings, and the module's keywords lead to it."""

import copy

import pytest
import torch

import torch_clr as clr
from tests.search.test_column_search import usual
from torch_clr.paper.paper_search import PaperSearch
from torch_clr.search.one_rule.column_search import ColumnSearch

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
def test_a_keyword_that_the_chosen_search_never_reads_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} (would have no effect|is for the paper's search)"):
        Module(0.4, columns=COLUMNS, list_regression=False, **{name: 1})


def test_none_leaves_a_setting_to_the_search_but_is_a_value_of_retries():
    assert repr(Module(0.4, columns=COLUMNS, max_terms=None, cover=None)) == repr(Module(0.4, columns=COLUMNS))
    assert repr(Module(0.4, columns=None, objective="error", policy=None)) == repr(Module(0.4))
    assert Module(0.4, retries=None).search.list_regression.retries is None


def test_settings_are_read_and_set_on_the_search_alone():
    model = Module(0.4, columns=COLUMNS)
    assert (model.search.k, model.search.max_terms, model.search.objective) == (3, 4, "error")
    assert not hasattr(model, "k")
    with pytest.raises(AttributeError, match=r"assign to model\.search\.k"):
        model.k = 2


def test_parameters_are_named_by_the_module_tree_and_load_under_their_older_names():
    network = torch.nn.Sequential(Module(0.4, spectral_bound=torch.nn.Parameter(torch.tensor(2.0))))
    name = "0.search.list_regression.spectral_bound"
    assert list(network.state_dict()) == list(dict(network.named_parameters())) == [name]
    twin = copy.deepcopy(network)
    twin.load_state_dict({name.replace("search.", ""): torch.tensor(5.0)})
    assert (twin.get_parameter(name).item(), network.get_parameter(name).item()) == (5, 2)


def test_negative_costs_are_refused_on_real_columns():
    class Bounded(clr.equations.LeastSquares):
        def costs(self, prediction, z):
            return -torch.exp(-(prediction - z).square())

    with pytest.raises(ValueError, match=r"at least 0, but Bounded\.costs gave"):
        Module(0.4, columns=COLUMNS, equation=Bounded())(*usual(100)[:3])
