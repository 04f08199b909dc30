"""MLflow's server with one more page, which stores the runs table's view and a write token in the browser.

MLflow applies a shared view only when its link is first opened, and reloading or going back loses it. A view
in the browser's own storage persists. `mlflow server --app-name trailvec` finds this app by its entry point.

Every local user can connect to a loopback port. One who could write to the registry could replace the
champion, or create a run whose artifacts are the store's private files, so a write needs the token.
"""

import json
import os
import secrets
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import create_fastapi_app

from trailvec.registry.ui import TOKEN_VARIABLE, VIEW_PAGE_PATH, VIEW_VARIABLE

# The storage keys are private to MLflow's UI. A browser test checks that they still take effect.
_VIEW_PAGE = """<!doctype html>
<title>trailvec</title>
<script>
const [experimentId, view] = %s;
const key = `MLflowLocalStorage-1.1-ExperimentPage-["${experimentId}"]-ReactComponentState`;
localStorage.setItem(key, JSON.stringify({ ...JSON.parse(localStorage.getItem(key)), ...view }));
localStorage.setItem("mlflow.workflowType_v1", JSON.stringify("machine_learning"));
location.replace(`/${location.hash}`);
</script>
"""
_READ_ONLY_POST_PATHS = frozenset(
    {
        "/graphql",
        *(
            f"/{api}/2.0/mlflow/{path}"
            for api in ("api", "ajax-api")
            for path in (
                "runs/search",
                "logged-models/search",
                "experiments/search",
                "experiments/search-datasets",
            )
        ),
    }
)
_WRITE_ERROR = {
    "error_code": "PERMISSION_DENIED",
    "message": "To make changes, first open the link that `trailvec ui` printed in this browser.",
}


def create_app() -> FastAPI:
    """Return MLflow's app with the view's page. VIEW_VARIABLE holds the experiment id and the view."""
    script_value = json.dumps(json.loads(os.environ[VIEW_VARIABLE])).replace("<", r"\u003c")
    token = os.environ[TOKEN_VARIABLE].encode()
    app: FastAPI = create_fastapi_app(flask_app)

    @app.middleware("http")
    async def handle_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # A cookie is shared by all ports of a host, and each server has its own token.
        cookie_name = f"trailvec-{request.scope['server'][1]}"
        path = request.scope["path"]
        if path == VIEW_PAGE_PATH:
            response = HTMLResponse(_VIEW_PAGE % script_value)
            if secrets.compare_digest(request.query_params.get("token", "").encode(), token):
                response.set_cookie(cookie_name, token.decode(), httponly=True, samesite="strict")
            return response
        is_read = request.method in ("GET", "HEAD") or path in _READ_ONLY_POST_PATHS
        if is_read or secrets.compare_digest(request.cookies.get(cookie_name, "").encode(), token):
            return await call_next(request)
        return JSONResponse(_WRITE_ERROR, 403)

    return app
