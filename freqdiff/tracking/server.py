"""MLflow's own app, as `freqdiff ui` serves it: with the defaults that MLflow keeps only in a browser."""

import json
from pathlib import Path
from typing import Any

from freqdiff.tracking.views import LAYOUT, LEADER_TAG

DEFAULTS = Path(__file__).with_name("defaults.html")


def create_app() -> Any:
    from mlflow.server import app
    from mlflow.server.fastapi_app import create_fastapi_app

    app.after_request(_adjusted)
    return create_fastapi_app(app)


def _adjusted(response: Any) -> Any:
    from flask import request

    if request.path == "/" and response.status_code in (200, 304):
        return _with_defaults()
    if request.path == "/ajax-api/2.0/mlflow/registered-models/search" and response.status_code == 200:
        # The list of models shows only the alias of the latest version, which is `candidate`.
        found = response.get_json()
        for model in found.get("registered_models", []):
            model["aliases"] = [alias for alias in model.get("aliases", []) if alias["alias"] != "candidate"]
        response.set_data(json.dumps(found))
    return response


def _with_defaults() -> Any:
    from flask import current_app, make_response

    page = Path(str(current_app.static_folder), "index.html").read_text(encoding="utf-8")
    values = f"<script>const freqdiff = {json.dumps({'layout': LAYOUT, 'leaderTag': LEADER_TAG})};</script>"
    return make_response(page.replace("</head>", f"{values}{DEFAULTS.read_text(encoding='utf-8')}</head>"))
