"""What a checkpoint of the layer holds, and how a run resumes without the remembered rows."""

import copy
import io
import pickle

import pytest
import torch

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
COLUMNS = clr.Columns(["a", "b", "c"])


def rows(seed=0, count=1600):
    x, noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).split(3, 1)
    return x, torch.where(x[:, 0] > 0, 2 * x[:, 1] + 0.1 * noise[:, 0], 3 * noise[:, 0])


def layer(**settings):
    return clr.ConditionalLinear(COLUMNS, 3, 0.4, **{"warmup": 30, "search_every": 400, "memory": 400, **settings})


def trained(head, steps, seed=0):
    x, z = rows(seed)
    for step in steps:
        batch = slice(16 * step, 16 * step + 16)
        head.train()(x[batch], x[batch], z[batch])
    return head


def resumed(head, **settings):
    other = layer(**settings)
    other.load_state_dict(head.state_dict())
    return other


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def exported(head):
    x = rows(1, 9)[0]
    torch.export.save(torch.export.export(head.eval(), (x, x)), file := io.BytesIO())
    return file.getvalue()


def targets_in(data):
    return sum(each.tobytes() in data for each in rows()[1][:160].numpy())


@pytest.mark.parametrize(
    "write", [lambda head: saved(head.state_dict()), saved, pickle.dumps], ids=["state_dict", "torch.save", "pickle"]
)
def test_the_rows_are_written_only_on_request(write):
    # The one target is the median of the first batch, about which the sums are taken.
    assert targets_in(write(trained(layer(), range(10)))) <= 1
    assert targets_in(write(trained(layer(store_rows=True), range(10)))) == 160


def test_an_exported_program_holds_no_rows():
    assert targets_in(exported(trained(layer(), range(10)))) <= 1


def test_saving_or_copying_a_layer_takes_no_rows_from_it():
    head = trained(layer(), range(20))
    pickle.dumps([head, head.state_dict()])
    assert head.search()
    assert copy.deepcopy(trained(layer(), range(20))).search()


@pytest.mark.parametrize("store_rows", [False, True])
def test_a_state_with_rows_loads_whole_into_either_kind_of_layer(store_rows):
    whole = trained(layer(store_rows=True), range(29))
    other = trained(resumed(whole, store_rows=store_rows), range(29, 35))
    other.store_rows = True
    torch.testing.assert_close(other.state_dict(), trained(whole, range(29, 35)).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("resume", [resumed, lambda head: pickle.loads(pickle.dumps(head))], ids=["state", "pickle"])
def test_a_search_that_falls_due_waits_until_the_lost_rows_are_replaced(resume):
    head = trained(resume(trained(layer(), range(29))), range(29, 54))
    assert head.condition == layer().condition
    assert "a > " in str(trained(head, [54]).condition)


def test_a_checkpoint_of_a_waiting_layer_goes_on_waiting():
    waiting = trained(resumed(trained(layer(), range(29)), store_rows=True), range(29, 33))
    head = trained(resumed(waiting), range(33, 54))
    assert head.condition == layer().condition
    assert "a > " in str(trained(head, [54]).condition)


def test_a_run_with_no_search_due_while_it_waits_continues_exactly():
    whole = trained(layer(search_every=30), range(32))
    other = trained(resumed(whole, search_every=30), range(32, 65))
    torch.testing.assert_close(other.weights, trained(whole, range(32, 65)).weights, rtol=0, atol=0)


def test_a_resumed_run_reaches_the_error_of_one_that_never_stopped():
    (x, z), ratios = rows(99, 4000), []
    for seed in range(4):
        whole = trained(layer(), range(29), seed)
        heads = [trained(head, range(29, 100), seed) for head in (resumed(whole), whole)]
        stopped, unstopped = (head.eval()(x, x, z) for head in heads)
        assert stopped.covered.float().mean() > 0.37
        ratios.append(stopped.loss / unstopped.loss)
    assert 0.9 < torch.stack(ratios).mean() < 1.1


def test_a_nearly_empty_memory_is_neither_searched_nor_fitted():
    head = trained(resumed(trained(layer(), range(27))), [27])
    before = head.weights
    with pytest.warns(clr.FitWarning, match="there was no search"):
        assert not head.search()
    with pytest.warns(clr.FitWarning, match="not refitted"):
        head.condition = "a > 1"
    assert torch.equal(head.weights, before)


def test_store_rows_must_be_a_boolean():
    with pytest.raises(ValueError, match="store_rows must be True or False"):
        layer(store_rows="no")
