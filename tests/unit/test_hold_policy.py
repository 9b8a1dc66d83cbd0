"""Which studies count as colonography. The descriptions in this file are model-labelled."""

import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset

from toponode.intake.hold_policy import get_hold_reason
from toponode.settings.schema import Sender
from toponode_db.reasons import ReasonCode
from toponode_model.colonography import is_colonography, is_unnamed

COLONOGRAPHY_DESCRIPTIONS = """
CT Colonography|ct colonograpy|CT COLONOGRPAHY|CT COLNOGRAPHY|CTColonography|CT Colonagraphy
CT colonogram|Virtual Colonoscopy|VIRT COLON|VirtualColon|CT COLON|CT colon prone/supine
Colon CO2 insufflation|CT colon cancer screening|CT colonography and staging|CT pneumocolon
CT-Kolonographie|CT Kolonografie nativ|Virtuelle Koloskopie|CT Dickdarm virtuell
Coloscopie virtuelle|Coloscanner|COLO-SCANNER A L'AIR|Colonographie par TDM
Colonografía por TC|COLONOSCOPIA VIRTUAL|ColoTC|TC colon|Colonscopia virtuale|Colongrafia TC
CT-colografie|Virtuele coloscopie|Kolonografia TK|Wirtualna kolonoskopia|DT kolon|CT-kolografi
Virtuální kolonoskopie|КТ-колонография|Виртуальная колоноскопия|Αξονική κολονογραφία
Abdomen^Colon_LowDose (Adult)|CT colon after incomplete colonoscopy
CT Kolon mit KM|TC colon senza mdc|CT Colon faecal tagging|Scanner colique au CO2|CT dikke darm
TK jelita grubego wirtualna|КТ толстой кишки|Sanal kolonoskopi|CT Large bowel virtual|CT colonoscopy
"""
OTHER_DESCRIPTIONS = """
CT colon cancer staging|COLON CA|CT CAP colon ca f/u|Colon carcinoma restaging|PET/CT COLON
CT Abdomen post colonoscopy perforation|Colon diverticulitis|Colon transit study|Colon mass biopsy
Staging Kolonkarzinom|Cancer du côlon TAP|Estadiaje cáncer de colon|Рак ободочной кишки
CT coronarography|Coronografia|CT cholangiography|Colangiografia|Ultrasonography|CT enterography
CT urography|CT angiography|Computed tomography|Virtual bronchoscopy|Colonna lombare|Collo TC
Colonne cervicale|Colostomy loopogram|Colorectal liver metastases|CT Colorado protocol|CT CHEST
CT abdomen pelvis prone|CTC|Color map|Oncology screening|CT ABD PELVIS S/P COLONOSCOPY|Colorectal FU
Virtual monoenergetic colon cancer staging|Virtual simulation colorectal RT|CT Colon RT|Kolon Tm BT
CT small bowel|CT abdomen pain after colonoscopy r/o free air
"""


def split_descriptions(text):
    return re.split(r"[|\n]", text.strip())


def build_header(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def build_topogram_header(study_description):
    return build_header(
        StudyDescription=study_description, BodyPartExamined="COLON", SeriesDescription="Topo T20s"
    )


@pytest.mark.parametrize("description", split_descriptions(COLONOGRAPHY_DESCRIPTIONS))
def test_is_colonography_accepts_description_in_any_case(description):
    assert is_colonography([description])
    assert is_colonography([description.upper()])


@pytest.mark.parametrize("description", split_descriptions(OTHER_DESCRIPTIONS))
def test_is_colonography_rejects_other_description(description):
    assert not is_colonography([description])


@pytest.mark.parametrize(("label", "max_error_rate"), [("yes", 0.05), ("no", 0.02)])
def test_is_colonography_classifies_real_descriptions(samples_directory, label, max_error_rate):
    with (samples_directory / "study-descriptions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    descriptions = [row["study_description"] for row in rows if row["colonography"] == label]
    expected = label == "yes"

    misclassified = [text for text in descriptions if is_colonography([text]) != expected]

    assert len(misclassified) <= max_error_rate * len(descriptions), misclassified


def test_is_colonography_rejects_staging_study_with_colon_protocol():
    assert not is_colonography(["CT staging", "Colon"])


@given(st.lists(st.text(max_size=80), max_size=4))
def test_explicit_description_decides_regardless_of_other_descriptions(other_descriptions):
    assert is_colonography([*other_descriptions, "CT colonography"])
    assert not is_unnamed([*other_descriptions, "CT chest"])


@pytest.mark.parametrize(
    "attributes",
    [
        {"ProtocolName": "Colonography"},
        {"ProtocolName": "CT colon", "SeriesDescription": "Topogram Thorax-Abdomen"},
        {"SeriesDescription": "Topo virtual colon"},
        {"ProcedureCodeSequence": [build_header(CodeValue="74263")]},
        {"ProcedureCodeSequence": [build_header(CodeValue="X1", CodeMeaning="CT colonography")]},
        {
            "RequestAttributesSequence": [
                build_header(RequestedProcedureDescription="CT colonography")
            ]
        },
    ],
)
def test_get_hold_reason_accepts_any_colonography_description_or_code(attributes):
    header = build_header(StudyDescription="Abdomen", **attributes)

    assert get_hold_reason(header, Sender(ae_title="CT")) is None


@pytest.mark.parametrize(
    ("description", "studies"),
    [
        ("", "colonography_or_unnamed"),
        ("Unspecified CT", "colonography_or_unnamed"),
        ("CT chest", "all"),
    ],
)
def test_get_hold_reason_accepts_study_within_sender_setting(description, studies):
    sender = Sender(ae_title="CT", studies=studies)

    assert get_hold_reason(build_topogram_header(description), sender) is None


@pytest.mark.parametrize(
    ("description", "studies", "expected_suggestion"),
    [
        ("", "colonography", '"colonography_or_unnamed"'),
        ("CT chest", "colonography_or_unnamed", '"all"'),
        ("HR CT", "colonography_or_unnamed", '"all"'),
    ],
)
def test_get_hold_reason_suggests_setting_that_includes_study(
    description, studies, expected_suggestion
):
    sender = Sender(ae_title="CT", studies=studies)

    reason = get_hold_reason(build_topogram_header(description), sender)

    assert reason.code == ReasonCode.NOT_COLONOGRAPHY
    assert expected_suggestion in reason.text


def test_get_hold_reason_accepts_study_matching_custom_pattern():
    header = build_header(StudyDescription="CTVC01")
    sender = Sender(ae_title="CT")

    assert get_hold_reason(header, sender) is not None
    assert get_hold_reason(header, sender, [re.compile("^CTVC")]) is None
