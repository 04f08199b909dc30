"""Every interface exposes the filters that `FilterOptions` declares."""

import inspect
import pydoc

import pytest

from trailvec.cli import main
from trailvec.model import Model
from trailvec.ranking.filter_options import FILTER_SPECS
from trailvec.serving.payloads import RecommendRequest, SimilarRequest

DOCUMENTED_FILTERS = [
    "allowed",
    "denied",
    "where",
    "same",
    "different",
    "within",
    "cap",
    "boost",
    "min_score",
    "active_within",
    "min_events",
    "stored_denied",
]


@pytest.mark.parametrize("method", [Model.similar_batch, Model.recommend])
def test_python_help_explains_every_filter(method):
    help_text = " ".join(pydoc.render_doc(method, renderer=pydoc.plaintext).split())
    for name in DOCUMENTED_FILTERS:
        assert name in inspect.signature(method).parameters
        assert f"{name}: {FILTER_SPECS[name].description}" in help_text


@pytest.mark.parametrize(
    ("request_type", "method"), [(SimilarRequest, Model.similar_batch), (RecommendRequest, Model.recommend)]
)
def test_http_fields_match_the_python_parameters_and_defaults(request_type, method):
    _self, _queries, *parameters = inspect.signature(method).parameters.values()
    query_fields = (request_type.SINGLE_FIELD, request_type.BATCH_FIELD, "model", "user")
    defaults = {
        name: field.default for name, field in request_type.model_fields.items() if name not in query_fields
    }
    assert defaults == {parameter.name: parameter.default for parameter in parameters}


@pytest.mark.parametrize("command", ["similar", "recommend", "export"])
def test_command_help_lists_every_filter(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    help_words = capsys.readouterr().out.split()
    expected_flags = [f"--{name}".replace("_", "-") for name in DOCUMENTED_FILTERS if name != "stored_denied"]
    assert {*expected_flags, "--no-stored-denied"} <= set(help_words)


@pytest.mark.parametrize("item", ["boots-0", [0.5] * 16])
def test_misspelt_filter_is_rejected(plain_model, item):
    with pytest.raises(TypeError, match="'deneid'"):
        plain_model.similar(item, deneid=["socks-1"])
