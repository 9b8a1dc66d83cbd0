"""Chooses the presentation contexts that the listener accepts.

Every Storage SOP class is accepted, because one rejected class can make a sender abandon the study.
"""

from collections import defaultdict
from collections.abc import Iterable

from pydicom import uid
from pydicom.uid import UID
from pynetdicom import build_context
from pynetdicom.pdu_primitives import SOPClassCommonExtendedNegotiation
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import ServiceClass, StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import uid_to_service_class

from toponode.delivery.commitment import STORAGE_COMMITMENT_SOP_CLASS
from toponode.intake.access_control import PeerPermissions

# The transfer syntaxes that the worker can decode and that preserve the scanner's pixel values.
LOSSLESS_TRANSFER_SYNTAXES = (
    *uid.UncompressedTransferSyntaxes,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
)


def build_supported_contexts(
    proposed_contexts: Iterable[PresentationContext], permissions: PeerPermissions
) -> list[PresentationContext]:
    """Return a supported context for each proposed SOP class that `permissions` allows.

    The list is built from the proposal, because pynetdicom would copy a fixed list of all SOP
    classes for every association.
    """
    syntaxes_by_sop_class: dict[UID, list[UID]] = defaultdict(list)
    for proposal in proposed_contexts:
        if proposal.abstract_syntax:
            syntaxes_by_sop_class[proposal.abstract_syntax] += proposal.transfer_syntax
    contexts = []
    for sop_class, syntaxes in syntaxes_by_sop_class.items():
        context = build_context(sop_class, [*_sort_by_preference(syntaxes)])
        is_verification = uid_to_service_class(sop_class) is VerificationServiceClass
        if sop_class == STORAGE_COMMITMENT_SOP_CLASS and permissions.may_report_commitment:
            # The peer that opens the association is the SCP (PS3.4 J.3.3).
            context.scu_role = False
            context.scp_role = True
            contexts.append(context)
        elif is_verification or (permissions.sender and _may_be_storage(sop_class)):
            contexts.append(context)
    return contexts


def declare_unknown_classes_as_storage(
    contexts: Iterable[PresentationContext],
) -> dict[UID, SOPClassCommonExtendedNegotiation]:
    """Return the negotiation items that make pynetdicom treat unknown SOP classes as Storage.

    These are private and retired classes. The items apply to one association only, whereas
    registering the classes with pynetdicom would change global state.
    """
    items = {}
    for context in contexts:
        sop_class = context.abstract_syntax
        if sop_class and _is_unknown(sop_class):
            item = SOPClassCommonExtendedNegotiation()
            item.sop_class_uid = sop_class
            item.service_class_uid = UID(StorageServiceClass.uid)
            items[sop_class] = item
    return items


def _sort_by_preference(syntaxes: list[UID]) -> list[UID]:
    """Put the lossless syntaxes first, and remove private ones unless there are no others.

    The sender's order is otherwise kept, so that the sender need not transcode.
    """
    standard_syntaxes = [syntax for syntax in syntaxes if syntax.is_transfer_syntax]
    distinct_syntaxes = dict.fromkeys(standard_syntaxes or syntaxes)
    return sorted(distinct_syntaxes, key=lambda syntax: syntax not in LOSSLESS_TRANSFER_SYNTAXES)


def _may_be_storage(sop_class: UID) -> bool:
    service_class = uid_to_service_class(sop_class)
    return _is_unknown(sop_class) or issubclass(service_class, StorageServiceClass)


def _is_unknown(sop_class: UID) -> bool:
    return uid_to_service_class(sop_class) is ServiceClass
