"""Routes for the page on which an operator erases a patient."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from toponode.admin.erasure import UNKNOWN_PATIENT_MESSAGE, Erasure, format_data_counts
from toponode.console.dependencies import CSRF_PROTECTION, OperatorContext
from toponode.console.query_parameters import ShortText
from toponode.console.state import FlashLevel, add_flash_messages
from toponode.console.templating import render_page
from toponode.console.urls import redirect_to

router = APIRouter()


@router.get("/erase")
def show_erasure_page(
    request: Request, context: OperatorContext, patient: ShortText = ""
) -> Response:
    """Show the search form, and what the node stores about the Patient ID `patient`, if given."""
    patient = patient.strip()
    if not patient:
        return render_page(request, "erase.html", patient="")
    erasure = Erasure(context, patient)
    patient_data = erasure.load_patient_data()
    return render_page(
        request,
        "erase.html",
        patient=patient,
        patient_data=patient_data,
        record_counts=format_data_counts(patient_data),
        external_copies=erasure.describe_remaining_copies(patient_data),
        has_database_copies=bool(erasure.copies),
        not_found_message=UNKNOWN_PATIENT_MESSAGE,
    )


@router.post("/erase", dependencies=CSRF_PROTECTION)
def erase_patient(
    request: Request,
    context: OperatorContext,
    *,
    patient: Annotated[ShortText, Form()],
    opt_out: Annotated[bool, Form()] = False,
    delete_copies: Annotated[bool, Form()] = False,
) -> Response:
    """Erase the Patient ID `patient`, and warn of each copy that the node cannot erase."""
    erasure = Erasure(context, patient.strip())
    patient_data = erasure.load_patient_data()
    messages = erasure.erase_patient(opt_out=opt_out) or [UNKNOWN_PATIENT_MESSAGE]
    add_flash_messages(request, FlashLevel.SUCCESS, *messages)
    if delete_copies and erasure.copies:
        add_flash_messages(request, FlashLevel.SUCCESS, erasure.delete_copies())
    for external_copy in erasure.describe_remaining_copies(patient_data):
        warning = f"The erasure does not cover: {external_copy}"
        add_flash_messages(request, FlashLevel.WARNING, warning)
    return redirect_to("/erase")
