"""The coded concepts of the Structured Report. docs/conformance.md lists where each is used."""

from pydicom.sr.coding import Code

from toponode.reports import report_text
from toponode_model.enums import Label

PRIVATE_SCHEME = "99TOPONODE"

# Containers.
DOCUMENT_TITLE = Code("126001", "DCM", "Oncology Measurement Report")
QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
IMAGING_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")

# Results.
SUMMARY = Code("55112-7", "LN", "Summary")
COMMENT = Code("121106", "DCM", "Comment")
FINDING = Code("121071", "DCM", "Finding")
FINDING_SITE = Code("363698007", "SCT", "Finding Site")
COLON = Code("71854001", "SCT", "Colon")
POLYP_OF_COLON = Code("68496003", "SCT", "Polyp of colon")
DETECTED = Code("260373001", "SCT", "Detected")
NOT_DETECTED = Code("260415000", "SCT", "Not detected")  # A topogram cannot show "Absent".
UNDETERMINED = Code("373068000", "SCT", "Undetermined")
UNDETERMINED_REASON = Code("REASON", PRIVATE_SCHEME, "Reason for undetermined result")
INCOMPLETE = Code("INCOMPLETE", PRIVATE_SCHEME, "Incomplete")
NOT_ASSESSED = Code("NOT-ASSESSED", PRIVATE_SCHEME, "Not assessed")
SIZE_DESCRIPTOR = Code("112025", "DCM", "Size Descriptor")
SIZES = {
    Label.SMALL: Code("255507004", "SCT", "Small"),
    Label.LARGE: Code("255509001", "SCT", "Large"),
}
PROBABILITIES = {
    Label.POLYP: Code("122157", "DCM", "Probability"),
    Label.SMALL: Code("P-SMALL", PRIVATE_SCHEME, report_text.format_probability_name(Label.SMALL)),
    Label.LARGE: Code("P-LARGE", PRIVATE_SCHEME, report_text.format_probability_name(Label.LARGE)),
}
PERCENT = Code("%", "UCUM", "%")

# Context of a measurement group.
ALGORITHM_NAME = Code("111001", "DCM", "Algorithm Name")
ALGORITHM_VERSION = Code("111003", "DCM", "Algorithm Version")
TRACKING_IDENTIFIER = Code("112039", "DCM", "Tracking Identifier")
TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
SOURCE_OF_MEASUREMENT = Code("121112", "DCM", "Source of Measurement")

# Context of the document.
LANGUAGE = Code("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = Code("en-US", "RFC5646", "English (United States)")
OBSERVER_TYPE = Code("121005", "DCM", "Observer Type")
DEVICE = Code("121007", "DCM", "Device")
DEVICE_OBSERVER_UID = Code("121012", "DCM", "Device Observer UID")
DEVICE_OBSERVER_NAME = Code("121013", "DCM", "Device Observer Name")
PROCEDURE_REPORTED = Code("121058", "DCM", "Procedure reported")
CT_PROCEDURE = Code("25045-6", "LN", "CT unspecified body region")
REVISION_NUMBER = Code("REVISION", PRIVATE_SCHEME, "Revision number")
