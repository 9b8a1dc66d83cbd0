"""The `erase` command, which erases one patient's data."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from toponode.cli.context import open_context
from toponode.cli.options import DEFAULT_CONFIG_PATH, ConfigOption, YesFlag
from toponode.cli.output import (
    escape_control_characters,
    print_table,
    prompt_for_confirmation,
    require_confirmation,
)
from toponode.errors import NodeError
from toponode_db.records import Study

if TYPE_CHECKING:
    from toponode.admin.erasure import Erasure

app = Typer()


@app.command("erase")
def erase_patient(
    *,
    patient: Annotated[
        str, Option("--patient", metavar="ID", help="The Patient ID, or ID^^^ISSUER.")
    ],
    opt_out: bool = Option(
        False, "--opt-out", help="Also drop every later study of this patient, permanently."
    ),
    assume_yes: YesFlag = False,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    """Erase a patient's images, reports, names, IDs and feedback.

    The command lists the patient's studies, and asks for confirmation first.
    """
    from toponode.admin.erasure import UNKNOWN_PATIENT_MESSAGE, Erasure, format_data_counts

    with open_context(config_path, must_exist=True) as context:
        erasure = Erasure(context, patient.strip())
        patient_data = erasure.load_patient_data()
        if patient_data.studies:
            _print_studies(patient_data.studies.values())
            if patient_data.obstacle and not patient_data.is_obstacle_temporary:
                raise NodeError(f"Nothing was erased. {patient_data.obstacle}")
            print(f"Found: {format_data_counts(patient_data)}.")
            require_confirmation("Erase this data permanently?", assume_yes=assume_yes)
        elif opt_out:
            print(UNKNOWN_PATIENT_MESSAGE)
            require_confirmation("Drop every later study with this ID?", assume_yes=assume_yes)
        else:
            erasure.scrub_erased_data()  # Completes an interrupted erasure of this patient.
            raise NodeError(
                f"{UNKNOWN_PATIENT_MESSAGE} Search for the patient with `toponode queue "
                "list --search`."
            )
        for message in erasure.erase_patient(opt_out=opt_out):
            print(escape_control_characters(message))
        _offer_copy_deletion(erasure, assume_yes=assume_yes)
        print("This erasure does not cover:")
        for location in erasure.describe_remaining_copies(patient_data):
            print(f"  - {escape_control_characters(location)}")


def _print_studies(studies: Iterable[Study]) -> None:
    rows = [
        (study.patient_id, study.patient_name, study.accession_number, study.study_date)
        for study in studies
    ]
    print_table([("PATIENT ID", "NAME", "ACCESSION", "DATE"), *rows])


def _offer_copy_deletion(erasure: Erasure, *, assume_yes: bool) -> None:
    """Delete the database copies that migrations and moves left, if the user confirms."""
    file_names = ", ".join(path.name for path in erasure.copies)
    prompt = f"Earlier copies of the whole database remain: {file_names}. Delete them?"
    if file_names and prompt_for_confirmation(prompt, assume_yes=assume_yes):
        print(erasure.delete_copies())
