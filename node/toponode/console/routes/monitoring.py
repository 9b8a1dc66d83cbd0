"""Routes for load balancers and Prometheus. They need no login and return no patient data."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from toponode.admin.health import get_health
from toponode.console.dependencies import AppStateDependency
from toponode.console.metrics import NodeCollector

router = APIRouter(tags=["monitoring"])


@router.get("/healthz", name="healthz")
def report_health(app_state: AppStateDependency) -> Response:
    """Return the node's status, with HTTP 503 while new topograms would get no result."""
    node_health = get_health(app_state.database, app_state.settings)
    body: dict[str, object] = {"status": node_health.status}
    if node_health.conditions:
        body["conditions"] = node_health.conditions
    return JSONResponse(body, 503 if node_health.status == "failing" else 200)


@router.get("/metrics", name="metrics", response_class=Response)
def export_metrics(app_state: AppStateDependency) -> Response:
    """Return the node's metrics in the Prometheus text format."""
    collector = NodeCollector(app_state.database, app_state.settings)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)
