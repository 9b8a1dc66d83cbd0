"""Routes for exports, DICOM files and images. The API serves the same routes under /api."""

import math
from collections.abc import Iterator
from io import BytesIO
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Response
from fastapi.responses import StreamingResponse
from PIL import Image, ImageDraw

from toponode.admin import exports
from toponode.admin.audited_queries import AuditedQueries
from toponode.console.dependencies import ViewerContext
from toponode.console.query_parameters import EventParameters, JobParameters
from toponode.reports.image_rendering import render_topogram
from toponode.reports.report_reader import extract_capture_image
from toponode_db.errors import CorruptBlobError
from toponode_model.dicom import read_dicom
from toponode_model.errors import ImageError
from toponode_model.topogram import read_topogram

router = APIRouter(tags=["files"])

_MAX_PREVIEW_SIZE_PIXELS = 900
_PLACEHOLDER_SIZE_PIXELS = 300


@router.get("/jobs.csv", response_class=StreamingResponse)
def export_jobs(context: ViewerContext, query: JobParameters) -> Response:
    """Export every matching job as CSV, oldest first."""
    jobs = context.queries.iter_jobs(query.build_filter(context.database))
    return _stream_file(exports.iter_jobs_csv(jobs), "jobs.csv", "text/csv")


@router.get("/feedback.csv", response_class=StreamingResponse)
def export_feedback(context: ViewerContext) -> Response:
    """Export the labels that readers have recorded, as CSV."""
    chunks = exports.iter_feedback_csv(context.queries.load_feedback())
    return _stream_file(chunks, "feedback.csv", "text/csv")


@router.get("/audit.{form}", response_class=StreamingResponse)
def export_audit_trail(
    context: ViewerContext,
    file_format: Annotated[Literal["csv", "jsonl"], Path(alias="form")],
    query: EventParameters,
) -> Response:
    """Export every matching audit event as CSV or JSON Lines, oldest first."""
    events = context.queries.export_events(query.build_filter(), query.after or 0)
    if file_format == "csv":
        return _stream_file(exports.iter_events_csv(events), "audit.csv", "text/csv")
    return _stream_file(exports.iter_events_jsonl(events), "audit.jsonl", "application/jsonl")


@router.get("/jobs/{job_id}/{kind}.dcm", name="dicom_file", response_class=Response)
def download_dicom_file(
    context: ViewerContext, job_id: int, kind: Literal["topogram", "sr", "sc"]
) -> Response:
    """Return the job's topogram, Structured Report or Secondary Capture as a DICOM file."""
    if kind == "topogram":
        content = context.queries.load_image(job_id)
    else:
        content = context.queries.load_reports(job_id, kind=kind)[0].data
    headers = _build_attachment_headers(f"job-{job_id}-{kind}.dcm")
    return Response(content, headers=headers, media_type="application/dicom")


@router.get("/jobs/{job_id}/{kind}.png", name="picture", response_class=Response)
def render_png(context: ViewerContext, job_id: int, kind: Literal["topogram", "sc"]) -> Response:
    """Return the job's topogram or Secondary Capture as a PNG image."""
    if kind == "topogram":
        image = _render_topogram_preview(context.queries, job_id)
    else:
        report = context.queries.load_reports(job_id, "viewed", kind)[0]
        image = extract_capture_image(read_dicom(report.data))
    buffer = BytesIO()
    image.save(buffer, "png", compress_level=1)
    return Response(buffer.getvalue(), media_type="image/png")


def _render_topogram_preview(queries: AuditedQueries, job_id: int) -> Image.Image:
    """Render the topogram at one pixel per millimeter at most, or a placeholder if unreadable."""
    try:
        topogram = read_topogram(read_dicom(queries.load_image(job_id, "viewed")))
    except ImageError, CorruptBlobError:
        return _render_placeholder()
    size_pixels = min(_MAX_PREVIEW_SIZE_PIXELS, math.ceil(max(topogram.extent)))
    return render_topogram(topogram, (size_pixels, size_pixels))


def _render_placeholder() -> Image.Image:
    image = Image.new("RGB", (_PLACEHOLDER_SIZE_PIXELS, _PLACEHOLDER_SIZE_PIXELS))
    center = (image.width // 2, image.height // 2)
    ImageDraw.Draw(image).text(center, "Unreadable image", "gray", anchor="mm", font_size=26)
    return image


def _stream_file(chunks: Iterator[str], file_name: str, media_type: str) -> Response:
    headers = _build_attachment_headers(file_name)
    return StreamingResponse(chunks, headers=headers, media_type=media_type)


def _build_attachment_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}
