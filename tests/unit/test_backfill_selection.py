"""Which series and images a backfill selects, and when a retrieve counts as successful."""

from datetime import datetime

import pytest
from pydicom import Dataset, uid

from toponode.backfill.matches import FindResult, RemoteStudy
from toponode.backfill.responses import RequestError, check_retrieve_response
from toponode.backfill.selection import SeriesSelection, is_eligible_series, is_live, select_images
from toponode.settings.schema import Sender, Source

SOURCE = Source(name="pacs", ae_title="PACS", host="127.0.0.1", port=104)
STUDY_UID = "1"
SERIES_UID = "2"
LOCALIZER = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
AXIAL = {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"]}


def build_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def build_listing(image_attributes, is_truncated=False):
    """Return the result of an IMAGE-level query. The images' UIDs are 3.0, 3.1 and so on."""
    parent_uids = {"StudyInstanceUID": STUDY_UID, "SeriesInstanceUID": SERIES_UID}
    matches = [
        build_dataset(**parent_uids | {"SOPInstanceUID": f"3.{index}"} | attributes)
        for index, attributes in enumerate(image_attributes)
    ]
    return FindResult(matches=matches, is_truncated=is_truncated)


def build_final_response(status, **counts_by_state):
    counts = {f"NumberOf{state}Suboperations": count for state, count in counts_by_state.items()}
    return build_dataset(Status=status, **counts)


@pytest.mark.parametrize(
    ("reported_count", "image_attributes", "expected"),
    [
        (
            2,
            [LOCALIZER] * 2,
            SeriesSelection(instance_count=2, expected_count=2, localizer_uids={"3.0", "3.1"}),
        ),
        (
            2,
            [AXIAL, LOCALIZER],
            SeriesSelection(
                instance_count=2, expected_count=1, image_uids=("3.1",), localizer_uids={"3.1"}
            ),
        ),
        (2, [], SeriesSelection(instance_count=2, expected_count=1)),
        (
            None,
            [{}] * 2,
            SeriesSelection(instance_count=2, expected_count=2, image_uids=("3.0", "3.1")),
        ),
        (
            None,
            [{}, {"SOPInstanceUID": ""}, {"SeriesInstanceUID": "9"}],
            SeriesSelection(instance_count=1, expected_count=1, image_uids=("3.0",)),
        ),
    ],
)
def test_select_images_selects_possible_localizers(reported_count, image_attributes, expected):
    listing = build_listing(image_attributes)

    assert select_images(STUDY_UID, SERIES_UID, reported_count, listing) == expected


@pytest.mark.parametrize(
    ("reported_count", "image_attributes"),
    [
        (2, [AXIAL] * 2),
        (2, [{}] * 7),
        (None, [{}] * 7),
        (1, [{"SOPClassUID": uid.EnhancedCTImageStorage}]),
        (1, [{"NumberOfFrames": 1100}]),
        (0, []),
    ],
)
def test_select_images_skips_series_that_cannot_be_topograms(reported_count, image_attributes):
    listing = build_listing(image_attributes)

    assert select_images(STUDY_UID, SERIES_UID, reported_count, listing) is None


@pytest.mark.parametrize("listing", [build_listing([]), build_listing([{}] * 3, is_truncated=True)])
def test_select_images_rejects_series_of_unknown_size(listing):
    with pytest.raises(RequestError, match="neither counts nor fully lists"):
        select_images(STUDY_UID, SERIES_UID, None, listing)


@pytest.mark.parametrize(
    ("study_attributes", "series_attributes", "studies", "expected"),
    [
        ({"StudyDescription": "CT Kolonografie"}, {}, "colonography", True),
        (
            {"StudyDescription": "CT abdomen"},
            {"ProtocolName": "Virtual colon"},
            "colonography",
            True,
        ),
        ({"ProcedureCodeSequence": [build_dataset(CodeValue="74263")]}, {}, "colonography", True),
        ({"StudyDescription": "Colon cancer staging"}, {}, "colonography_or_unnamed", False),
        ({"StudyDescription": "CT"}, {}, "colonography", False),
        ({"StudyDescription": "CT"}, {}, "colonography_or_unnamed", True),
        ({"StudyDescription": "CT head"}, {}, "all", True),
        ({"StudyDescription": "CT head"}, {"Modality": "SR"}, "all", False),
    ],
)
def test_is_eligible_series_applies_intake_rules(
    study_attributes, series_attributes, studies, expected
):
    study = RemoteStudy.from_match(build_dataset(**study_attributes))
    sender = Sender(ae_title="PACS", studies=studies)

    assert is_eligible_series(study, build_dataset(**series_attributes), sender, ()) is expected


@pytest.mark.parametrize(
    ("study_date", "study_time", "expected"),
    [("20240304", "2200", True), ("20240304", "215959", False), ("20240305", "", True)],
)
def test_is_live_is_true_for_six_hours(study_date, study_time, expected):
    study = RemoteStudy.from_match(build_dataset(StudyDate=study_date, StudyTime=study_time))

    assert is_live(study, now=datetime(2024, 3, 5, 4)) is expected


@pytest.mark.parametrize(
    "response",
    [
        build_final_response(0),
        build_final_response(0, Completed=2),
        build_final_response(0xB000, Completed=1, Warning=1, Failed=0),
    ],
)
def test_check_retrieve_response_accepts_complete_retrieve(response):
    check_retrieve_response(response, 2, SOURCE, "TOPONODE")  # Must not raise.


@pytest.mark.parametrize(
    "response",
    [
        build_final_response(0, Completed=0),
        build_final_response(0, Completed=2, Failed=1),
        build_final_response(0xB000),
        build_final_response(0xB000, Completed=1, Failed=1),
        build_final_response(0xA702),
    ],
)
def test_check_retrieve_response_rejects_incomplete_retrieve(response):
    with pytest.raises(RequestError, match="of 2 images"):
        check_retrieve_response(response, 2, SOURCE, "TOPONODE")
