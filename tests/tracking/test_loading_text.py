import ast
import json
from dataclasses import replace

import pytest

from freqdiff.report.words import loading_text


def arguments_in(text):
    _, assignment = ast.parse(text).body
    return [argument.value for argument in assignment.value.args]


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("http://mlflow.example:5000/team", "http://mlflow.example:5000/team"),
        ("https://me:secret@mlflow.example", "https://mlflow.example"),
        ("https://secret@mlflow.example/?token=secret#secret", "https://mlflow.example/"),
        ("postgresql://me:se/cr@et@db.example/runs", "postgresql://db.example/runs"),
        ("postgresql://db.example/runs?password=secret", "postgresql://db.example/runs"),
        ("databricks", "databricks"),
        ("sqlite:////home/me@lab/mlflow.db", "sqlite:////home/me@lab/mlflow.db"),
    ],
)
def test_the_text_names_the_store_without_its_secrets(uri, shown):
    assert arguments_in(loading_text("models:/m@best", uri)) == ["models:/m@best", shown]


@pytest.mark.parametrize("uri", ["mysql://me:se?cret@db.example", "mysql://db.example?password=se@cret"])
def test_a_uri_whose_password_has_no_clear_end_is_left_to_the_environment(uri):
    assert arguments_in(loading_text("models:/m@best", uri)) == ["models:/m@best"]


def test_any_path_stays_text_on_one_line():
    uri = 'sqlite:////it\'s "a"); exit()\n```\\/mlflow.db'
    text = loading_text("models:/m@best", uri)
    assert "\n" not in text and arguments_in(text) == ["models:/m@best", uri]


def test_a_results_json_leaves_the_login_out(search, trained):
    result = replace(
        search("power_law", confirm__seeds=0), tracking_uri="https://me:secret@example.org/mlflow"
    )
    assert result.as_json()["tracking_uri"] == "https://example.org/mlflow"
    assert "secret" not in json.dumps(result.as_json())
