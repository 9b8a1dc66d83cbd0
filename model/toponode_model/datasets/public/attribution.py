"""The attribution and license text that is stored with the public data."""

from collections.abc import Collection

from toponode_model.datasets.public.index import COLONOGRAPHY_COLLECTION, TCGA_COAD_COLLECTION

ATTRIBUTION_FILE_NAME = "CREDIT.txt"

_CITATIONS = {
    COLONOGRAPHY_COLLECTION: """\
CT COLONOGRAPHY (ACRIN 6664), https://doi.org/10.7937/k9/tcia.2015.nwtesay1
The patients were labelled by the ACRIN 6664 investigators.
""",
    TCGA_COAD_COLLECTION: """\
TCGA-COAD, https://doi.org/10.7937/k9/tcia.2016.hjjhboxz
It has no polyp labels. Its patients have colon cancer, and the manifest counts each as large,
following Jinsakul, Tsai, Tsai and Wu, Mathematics 7(12):1170, 2019.
""",
}
_INTRODUCTION = """\
These data were published by The Cancer Imaging Archive, and the images were downloaded from the
Imaging Data Commons. The images are an unchanged selection from:
"""
_LICENSE = """\
Licence: CC BY 3.0, https://creativecommons.org/licenses/by/3.0/
Keep this file with the data, and cite each collection as its page asks.
"""


def format_attribution(collection_ids: Collection[str]) -> str:
    """Return the text of `CREDIT.txt` for a data set with images from `collection_ids`."""
    citations = [
        text for collection_id, text in _CITATIONS.items() if collection_id in collection_ids
    ]
    return "\n".join((_INTRODUCTION, *citations, _LICENSE))
