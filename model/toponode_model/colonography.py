"""Decides from a study's descriptions and procedure codes whether it is a CT colonography."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain, product
from typing import Self

from pydicom import Dataset

from toponode_model.dicom import get_sequence_items, get_text

_DESCRIPTION_KEYWORDS = (
    "StudyDescription",
    "ProtocolName",
    "RequestedProcedureDescription",
    "PerformedProcedureStepDescription",
    "ScheduledProcedureStepDescription",
)
_CODE_SEQUENCE_KEYWORDS = (
    "ProcedureCodeSequence",
    "RequestedProcedureCodeSequence",
    "PerformedProtocolCodeSequence",
    "ScheduledProtocolCodeSequence",
)
_MAX_SEQUENCE_ITEMS = 16
_MAX_TEXT_LENGTH = 256
_MIN_NAME_SIMILARITY = 0.8  # Allows one or two letters that are wrong, swapped or missing.

# The procedure codes of LOINC (the CT Colonography value set), SNOMED CT and CPT.
_COLONOGRAPHY_CODES = frozenset(
    "60515-4 72531-7 79069-1 79071-7 79101-2 82688-3 418714002 74261 74262 74263".split()  # noqa: SIM905
)

# The patterns below match the output of `_tokenize`, which has only lower-case Latin letters, with
# "c" for "k" and "f" for "ph". That is why they contain spellings such as "cidney" and "tomografy".
_TRANSLITERATION = str.maketrans(
    "абвгдеёжзиійклмнопрстуфхцчшыэюяαβγδεζηθικλμνξοπρσςτυφχωłøkß",
    "abvgdeezziiiclmnoprstufhccsyeuaavgdeziticlmnxoprsstyfholocs",
    "ьъ",
)

# One of these tokens is sufficient: colonography, colongrafia, colografie, colonogram and others.
_EXAM_NAME = re.compile(
    r"(?<!on)col(o|on|ono|o?no)gra|^coloscan|^colo(ct|tc|tac|tdm)$|^pneumocolon|^neumocolon"
)
_EXAM_NAME_STEM = "colonograf"
# Names of other examinations that resemble "colonography": coronarography, cholangiography, etc.
_SIMILAR_EXAM_NAME = re.compile(r"^(coron|chol|cole|colan|colp)")

# Tokens for the colon or its endoscopy. They identify a colonography only in context: see
# `_VIRTUAL_COLON` and `_is_colon_examination`.
_ORGAN = (
    r"(ct|tc)?(colo|colon|colique|diccdarm|diccedarm|tjocctarm|tycctarm|tyctarm|pacsusuol\w*|grubego"
    r"|tlusteho|streva|tolsto\w+|largebowel)(ct|tc|care)?"
)
_COLON = re.compile(rf"^{_ORGAN}$")
_VIRTUAL = r"(virt\w*|wirt\w*|eiconici|sanal)"
_ORGAN_OR_ENDOSCOPY = rf"({_ORGAN}|colo(no?)?sz?cop\w*)"
_VIRTUAL_COLON = re.compile(
    rf"\b({_VIRTUAL} ?{_ORGAN_OR_ENDOSCOPY}|{_ORGAN_OR_ENDOSCOPY} {_VIRTUAL})\b"
)
# These phrases identify a colonography without a separate token for the colon.
_CT_COLONOSCOPY = re.compile(r"\b((ct|tc) colo(no?)?scop|ctc (supine|prone))")
# Indications and techniques that are typical of a colonography.
_TECHNIQUE = re.compile(
    r"^(screen|cribado|depistage|insuf|co$|polyp|polip|prone$|bauchlage|procubit|prono$|decubit"
    r"|tagg|acrin$|ctc$|vc$|incomplet|failed$)|vorsorge$"
)
_CANCER = re.compile(r"^(ca|cancer\w*|crebs|cancro|carcinom\w*|rac\w?|neo|neoplas\w*)$")
# Indications that rule a colonography out, even if the description names the colon.
_OTHER_PURPOSE = re.compile(
    r"^(sta[gd]i|restag|estadi|estagi|tumou?r|onco|mets?$|metast|pet$|petct|mass$|divertic|transit"
    r"|perfor|postop|biops|drain|obstruct|bleed|resect|leac$|angio|chest|thora|tora|lung|cap$|tap$"
    r"|liver|planning$|sim$|simulat)"
)
_OTHER_BODY_PART = re.compile(
    r"^(head|brain|scull|cran|cerebr|schadel|copf|sinus|facial|orbit|necc$|hals$|cervic|spine|lumbar"
    r"|[bhl]ws$|card|heart|coronar|pulmon|ctpa$|cta$|aort|shoulder|hip$|cnee|extremit|trauma|polytraum"
    r"|urogra|renal|cidney|stone|cub$|pancrea|enterogra)"
)
_CT = r"ct|tc|tac|tdm|dt|tt|bt|mdct|msct|scan|scanner"
# Tokens that can accompany the name of the colon without changing the meaning.
_NEUTRAL_TERM = re.compile(
    rf"^({_CT}|abd\w*|addome|pelv\w*|rect\w*|adult\w*|routine|supine|ruccenlage|nativ\w*|contrast\w*"
    r"|w|o|wo|iv|c|cm|mdc|with|without|and|mit|ohne|con|sin|senza|avec|sans|com|sem|med|utan|uten|met"
    r"|zonder|low|dose|lowdose|ld|protocol\w*|study|exam\w*|diagnostic|tutcimus|air|d|l|a|au|de|del"
    r"|des|du|jelita|cisci)$"
)
# Tokens that name neither a body part nor a purpose.
_GENERIC_TERM = re.compile(
    rf"^({_CT}|[a-z]|wo|no|computed|tomografy|unspecified|uncnown|unbecannt|inconnu|unnamed|none|null"
    r"|default|description|study|exam\w*|procedure|protocol|outside|external|fremd\w*|import\w*"
    r"|research|adult|anonym\w*|topogram\w*|scout|localizer|surview|scanogram)$"
)


@dataclass(frozen=True)
class ExamDescription:
    """The texts and the procedure codes with which a DICOM header describes its study."""

    study: Sequence[str]  # The study-level descriptions and the meanings of the codes.
    series: str
    codes: Sequence[str]

    @classmethod
    def from_header(cls, header: Dataset) -> Self:
        """Read the descriptions and codes of `header` and of its Request Attributes Sequence."""
        datasets = [
            header,
            *get_sequence_items(header, "RequestAttributesSequence")[:_MAX_SEQUENCE_ITEMS],
        ]
        code_items = [
            code_item
            for dataset, keyword in product(datasets, _CODE_SEQUENCE_KEYWORDS)
            for code_item in get_sequence_items(dataset, keyword)[:_MAX_SEQUENCE_ITEMS]
        ]
        descriptions = [
            _read_truncated_text(dataset, keyword)
            for dataset, keyword in product(datasets, _DESCRIPTION_KEYWORDS)
        ]
        code_meanings = [_read_truncated_text(item, "CodeMeaning") for item in code_items]
        return cls(
            study=descriptions + code_meanings,
            series=_read_truncated_text(header, "SeriesDescription"),
            codes=[_read_truncated_text(item, "CodeValue") for item in code_items],
        )

    def is_colonography(self, patterns: Sequence[re.Pattern[str]] = ()) -> bool:
        """Return True if the study is a colonography, by the built-in rules or a site's `patterns`.

        The Series Description can confirm a colonography, but cannot rule one out, because a
        scanner uses one Series Description, such as "Topogram 0.6 T20s", for every kind of study.
        """
        if is_colonography(self.study, self.codes, patterns):
            return True
        return is_colonography([*self.study, self.series], self.codes, patterns)

    @property
    def names_another_examination(self) -> bool:
        """Whether the descriptions name another body part or purpose, and not a colonography.

        This is False for a plain "CT abdomen", under which some sites order a colonography.
        """
        tokens = _tokenize_all(self.study)
        other_patterns = (_OTHER_BODY_PART, _OTHER_PURPOSE, _CANCER)
        has_other_term = any(_matches_any(pattern, tokens) for pattern in other_patterns)
        return has_other_term and not self.is_colonography()


def is_colonography(
    descriptions: Sequence[str], codes: Sequence[str] = (), patterns: Sequence[re.Pattern[str]] = ()
) -> bool:
    """Return True if `descriptions` or procedure `codes` identify a CT colonography.

    `patterns` are a site's own regular expressions. They are matched against the original
    descriptions and codes, and one match is sufficient.
    """
    if _COLONOGRAPHY_CODES.intersection(codes):
        return True
    if any(_matches_any(pattern, (*descriptions, *codes)) for pattern in patterns):
        return True
    phrases = [_tokenize(description) for description in descriptions]
    tokens = list(chain.from_iterable(phrases))
    if any(map(_is_exam_name, tokens)) or _matches_any(_VIRTUAL_COLON, map(" ".join, phrases)):
        return True
    return not _has_other_purpose(tokens) and any(map(_is_colon_examination, phrases))


def is_unnamed(descriptions: Sequence[str]) -> bool:
    """Return True if `descriptions` are blank, or name no body part and no purpose."""
    return all(_GENERIC_TERM.search(token) for token in _tokenize_all(descriptions))


def _read_truncated_text(dataset: Dataset, keyword: str) -> str:
    return get_text(dataset, keyword)[:_MAX_TEXT_LENGTH].replace("\0", "")


def _tokenize(description: str) -> list[str]:
    """Split `description` into lower-case words without accents, digits or punctuation.

    CamelCase is split, Cyrillic and Greek are transliterated, and "large bowel" and the Dutch
    "dikke darm" each become one token.
    """
    decomposed = unicodedata.normalize("NFKD", description)
    unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
    camel_case_split = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", unaccented)
    transliterated = camel_case_split.lower().translate(_TRANSLITERATION).replace("ph", "f")
    compounds_joined = re.sub(r"\b(large|dicce)[ _]", r"\1", transliterated)
    return re.findall(r"[^\W\d_]+", compounds_joined)


def _tokenize_all(descriptions: Iterable[str]) -> list[str]:
    return [token for description in descriptions for token in _tokenize(description)]


def _matches_any(pattern: re.Pattern[str], strings: Iterable[str]) -> bool:
    return any(pattern.search(string) for string in strings)


def _is_exam_name(token: str) -> bool:
    """Return True if `token` is "colonography", a translation of it, or a misspelling of it."""
    token = token.removeprefix("ct")
    if _SIMILAR_EXAM_NAME.search(token):
        return False
    if _EXAM_NAME.search(token):
        return True
    if not token.startswith(("c", "ol")):
        return False
    prefix = token[: len(_EXAM_NAME_STEM) + 1]
    return SequenceMatcher(None, prefix, _EXAM_NAME_STEM).ratio() >= _MIN_NAME_SIMILARITY


def _has_other_purpose(tokens: Sequence[str]) -> bool:
    """Return True if `tokens` name an indication that rules a colonography out.

    "Colon cancer" describes a staging scan, but "colon cancer screening" does not.
    """
    is_screening = any(token.startswith("screen") for token in tokens)
    is_staging = _matches_any(_CANCER, tokens) and not is_screening
    return is_staging or _matches_any(_OTHER_PURPOSE, tokens)


def _is_colon_examination(tokens: Sequence[str]) -> bool:
    """Return True if one description names the colon alone, or with a colonography technique."""
    if not _matches_any(_COLON, tokens):
        return bool(_CT_COLONOSCOPY.search(" ".join(tokens)))
    is_colon_only = all(_COLON.search(token) or _NEUTRAL_TERM.search(token) for token in tokens)
    return is_colon_only or _matches_any(_TECHNIQUE, tokens)
