"""The kinds of DICOM object that the node sends to a destination."""

from enum import StrEnum

_WITHDRAWAL_SUFFIX = "_withdrawal"
_DEIDENTIFIED_SUFFIX = "_deidentified"


class ReportKind(StrEnum):
    """The type and the purpose of a report. The values are stored and appear in JSON output."""

    SR = "sr"  # The Structured Report that states a study's result.
    SC = "sc"  # The Secondary Capture that shows a study's result.
    KO = "ko"  # The rejection note, a Key Object Selection that lists retracted reports.
    SR_WITHDRAWAL = "sr_withdrawal"  # The two objects of a withdrawal notice.
    SC_WITHDRAWAL = "sc_withdrawal"
    SR_DEIDENTIFIED = "sr_deidentified"
    SC_DEIDENTIFIED = "sc_deidentified"
    KO_DEIDENTIFIED = "ko_deidentified"
    SR_WITHDRAWAL_DEIDENTIFIED = "sr_withdrawal_deidentified"
    SC_WITHDRAWAL_DEIDENTIFIED = "sc_withdrawal_deidentified"
    TOPOGRAM = "topogram"  # An image that accompanies reports. It is sent, but never stored.

    @property
    def base_kind(self) -> ReportKind:
        """The kind that determines the SOP class: `SR`, `SC`, `KO` or `TOPOGRAM`."""
        return ReportKind(self.removesuffix(_DEIDENTIFIED_SUFFIX).removesuffix(_WITHDRAWAL_SUFFIX))

    @property
    def deidentified_kind(self) -> ReportKind:
        """The kind of this report's de-identified copy."""
        return ReportKind(self.removesuffix(_DEIDENTIFIED_SUFFIX) + _DEIDENTIFIED_SUFFIX)

    @property
    def series_kind(self) -> ReportKind:
        """The kind whose series contains this report.

        A withdrawal notice joins the series of the report that it withdraws.
        """
        return ReportKind(self.replace(_WITHDRAWAL_SUFFIX, ""))

    @property
    def is_deidentified(self) -> bool:
        """Whether the report carries pseudonyms instead of the patient's identity."""
        return self.endswith(_DEIDENTIFIED_SUFFIX)

    @property
    def is_withdrawal_notice(self) -> bool:
        """Whether the report says "Result withdrawn" instead of stating a result."""
        return _WITHDRAWAL_SUFFIX in self

    @property
    def is_rejection_note(self) -> bool:
        """Whether the report asks an archive to hide retracted reports."""
        return self in (ReportKind.KO, ReportKind.KO_DEIDENTIFIED)

    @property
    def is_retraction(self) -> bool:
        """Whether the report announces a retraction. Routing rules never withhold these."""
        return self.is_rejection_note or self.is_withdrawal_notice

    @property
    def retraction_name(self) -> str:
        """The name that messages use for a kind whose `is_retraction` is True."""
        return "withdrawal notice" if self.is_withdrawal_notice else "rejection note"


# For SQL conditions, which cannot use the property.
RETRACTION_KINDS = tuple(kind for kind in ReportKind if kind.is_retraction)
