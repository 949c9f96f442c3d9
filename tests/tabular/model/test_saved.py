import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torch_clr import ConditionalRegressor

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = FIXTURES / "model_v1.json"


@pytest.fixture
def document():
    return json.loads(VERSION_1.read_bytes())


@pytest.fixture
def load(tmp_path):
    def load(document):
        (tmp_path / "model.json").write_text(json.dumps(document))
        return ConditionalRegressor.load(tmp_path / "model.json")

    return load


@pytest.mark.parametrize("fit", ["planted_fit", "awkward_fit"])
def test_a_loaded_model_is_the_same_to_the_bit(fit, request, tmp_path):
    estimator, frame = request.getfixturevalue(fit)[:2]
    estimator.save(tmp_path / "model.json")
    loaded = ConditionalRegressor.load(tmp_path / "model.json")
    for method in ("predict", "covers", "predict_interval"):
        assert getattr(loaded, method)(frame).tobytes() == getattr(estimator, method)(frame).tobytes()
    assert loaded.predict(frame[5:6])[0] == estimator.predict(frame)[5]
    np.testing.assert_array_equal(loaded.explain(frame).values, estimator.explain(frame).values)
    assert (loaded.summary(), loaded.to_dict()) == (estimator.summary(), estimator.to_dict())
    assert loaded.get_params() == estimator.get_params()


def test_sets_and_every_later_field_survive(mixed_table, tmp_path):
    frame, target, _ = mixed_table()
    text = "city in {'NA', 'None'} or (city not in {'NA', \"l'Aquila\"} and size > 5)"
    estimator = ConditionalRegressor(condition=text, regress_on=["size", "depth"], within=9, reliability=0.5).fit(
        frame, target
    )
    estimator.save(tmp_path / "model.json")
    loaded = ConditionalRegressor.load(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_bytes())["version"] == 4
    assert (loaded.model_, loaded.get_params()) == (estimator.model_, estimator.get_params())
    assert str(loaded.condition_) == text


def test_an_array_model_stays_positional(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 2))
    estimator = ConditionalRegressor(regress_on=np.array([1]), outside="nan", random_state=None).fit(x, x[:, 0] ** 2)
    estimator.save(tmp_path / "model.json")
    loaded = ConditionalRegressor.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(x), estimator.predict(x))
    assert not hasattr(loaded, "feature_names_in_")


def test_version_1_still_predicts_what_it_did():
    """Both fixtures were written once, from a simulated table. They must never be written again."""
    recorded = json.loads((FIXTURES / "model_v1_rows.json").read_bytes())
    frame, estimator = pd.DataFrame(recorded["rows"]), ConditionalRegressor.load(VERSION_1)
    assert estimator.predict(frame).tolist() == recorded["prediction"]
    assert estimator.segment_of(frame).tolist() == recorded["segment"]
    np.testing.assert_array_equal(estimator.predict_interval(frame)[:, 0], np.array(recorded["low"], float))


def test_reformatting_does_no_harm(document, tmp_path):
    whole = json.loads(
        json.dumps(document), parse_float=lambda text: int(float(text)) if text[-2:] == ".0" else float(text)
    )
    (tmp_path / "model.json").write_text(json.dumps(whole, sort_keys=True, indent=4), "utf-8-sig", newline="\r\n")
    assert ConditionalRegressor.load(tmp_path / "model.json").to_sql() == ConditionalRegressor.load(VERSION_1).to_sql()


def test_a_failed_save_keeps_the_old_file(planted_fit, tmp_path, monkeypatch):
    def full_disk(path, text, **_):
        path.write_bytes(text[:100].encode())
        raise OSError("No space left on device")

    (tmp_path / "model.json").write_bytes(old := VERSION_1.read_bytes())
    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(OSError, match="No space"):
        planted_fit[0].save(tmp_path / "model.json")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize("content", [b"", b"\x80\x04pickle", VERSION_1.read_bytes()[:2000], b"[1]", b'{"a": 1}'])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.json is .*not a saved model"):
        ConditionalRegressor.load(tmp_path / "model.json")


def test_deeply_nested_lists_are_refused(document, tmp_path):
    document["model"]["rules"] = "nest"
    for depth in range(100, 1001, 20):
        (tmp_path / "model.json").write_text(json.dumps(document).replace('"nest"', "[" * depth + "]" * depth))
        with pytest.raises(ValueError, match="is damaged"):
            ConditionalRegressor.load(tmp_path / "model.json")


def test_a_newer_version_is_refused(document, load):
    with pytest.raises(ValueError, match=r"newer torch-clr.*version 5.*Upgrade"):
        load(document | {"version": 5, "model": "anything"})


def test_a_changed_digit_is_noticed_unless_the_checksum_is_waived(document, load):
    document["model"]["rules"][0]["intercept"] = 1.5
    with pytest.raises(ValueError, match="does not match its checksum"):
        load(document)
    assert load(document | {"checksum": None}).intercept_ == 1.5


def changed(document, path, value):
    document = part = copy.deepcopy(document) | {"checksum": None}
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    return document


LITERAL = ("model", "rules", 0, "condition", "terms", 0, "literals", 0)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("version",), "1", "version must be a whole number"),
        (("parameters", "mu"), 3, "mu must be in"),
        (("model", "rules"), [], "no rule"),
        (("model", "columns", 0, "typical"), 10**400, "401 digits"),
        (("model", "rows"), 10**30, "model.rows: Input should be less than"),
        (("parameters", "family"), {"name": "tweedie", "colour": 1}, "family: expected the name and the settings"),
        (("model", "rules", 0, "coef"), [1.0], "1 coefficients for"),
        (("model", "rules", 0, "coef", 1), float("nan"), "model.rules.0.coef.1: Input should be a finite number"),
        (("model", "global_fit"), {}, "model.global_fit.condition: Field required"),
        (("model", "colour"), 1, "model.colour: Unexpected"),
        ((*LITERAL, "operator"), "in", "makes no sense"),
        (("model", "figures", "rules", 0, "radii", 0), 1e9, "radii"),
        ((*LITERAL, "column"), "gone", "'gone' is not in the table"),
        ((*LITERAL, "operator"), "<", "operator: Input should be '<='"),
        ((*LITERAL, "value"), None, "makes no sense"),
        ((*LITERAL, "value"), "what", "'what' is not a value of"),
    ],
)
def test_damage_is_named(document, load, path, value, message):
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        load(changed(document, path, value))


def places(part, path=()):
    items = part.items() if isinstance(part, dict) else enumerate(part[:2]) if isinstance(part, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


@pytest.mark.parametrize("huge", [10**400, -(10**400), 10**300, 2**64], ids=["400", "-400", "300", "64 bits"])
def test_a_huge_integer_anywhere_is_refused_or_leaves_a_model_that_prints(huge, load):
    document = json.loads((Path(__file__).parents[2] / "released" / "bc82e17" / "every_tweedie.json").read_bytes())
    refused = 0
    for path in {tuple(0 if key == 1 else key for key in path) for path in places(document)}:
        try:
            estimator = load(changed(document, path, huge))
        except ValueError:
            refused += 1
        else:
            assert estimator.summary()
    assert refused > 100


def test_any_changed_value_is_refused_or_leaves_a_model_that_works(document, load):
    frame = pd.DataFrame(json.loads((FIXTURES / "model_v1_rows.json").read_bytes())["rows"])
    paths, values, random = list(places(document)), [None, -1, 2.5, "x", [], {}, True], np.random.default_rng(0)
    refused = 0
    for _ in range(150):
        try:
            estimator = load(changed(document, paths[random.integers(len(paths))], values[random.integers(7)]))
        except ValueError:
            refused += 1
        else:
            assert estimator.summary()
            assert estimator.to_sql()
            assert json.dumps(estimator.to_dict(), allow_nan=False)
            assert np.isfinite(estimator.predict(frame)).all()
    assert refused > 100
