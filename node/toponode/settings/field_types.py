"""The pydantic field types of the settings, with their normalization and validation.

Each `ValueError` message is shown after the key and its value, so it starts in lower case.
"""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo

from toponode_db.backends.hosts import is_loopback

# The key of the validation context under which the settings file's directory is passed.
BASE_DIRECTORY_CONTEXT_KEY = "base_directory"

_AE_TITLE_PATTERN = re.compile(r"[ -\[\]-~]{1,16}")  # Printable ASCII except the backslash.
_HOST_NAME_PATTERN = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the settings file's directory, or else the working directory."""
    base_directory: Path = info.context[BASE_DIRECTORY_CONTEXT_KEY] if info.context else Path.cwd()
    return base_directory / path.expanduser()


def parse_ip_address(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an IP address, and convert an IPv4-mapped IPv6 address to IPv4.

    A socket that listens on "::" reports the addresses of its IPv4 peers in the mapped form.
    """
    ip_address = ipaddress.ip_address(address)
    if isinstance(ip_address, ipaddress.IPv6Address) and ip_address.ipv4_mapped:
        return ip_address.ipv4_mapped
    return ip_address


def _validate_ae_title(value: str) -> str:
    ae_title = value.strip()  # By PS3.5 6.2, surrounding spaces are not significant, but case is.
    if not _AE_TITLE_PATTERN.fullmatch(ae_title):
        raise ValueError("an AE title must have 1 to 16 ASCII characters, with no backslash")
    return ae_title


def _validate_host(value: str) -> str:
    host = value.strip()
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        if _HOST_NAME_PATTERN.fullmatch(host):
            return host
        raise ValueError("specify a host name or an IP address, with no port or scheme") from None


def _parse_network(value: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(str(value).strip(), strict=False)
    except ValueError:
        raise ValueError('specify an IP address or a network, such as "10.1.2.0/24"') from None


def _compile_pattern(value: object) -> re.Pattern[str]:
    try:
        pattern = re.compile(str(value), re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"the value is not a regular expression ({error})") from None
    if pattern.search(""):
        raise ValueError(
            'the pattern matches every study. To classify every study, set studies = "all" for '
            "the sender instead"
        )
    return pattern


def _validate_dicomweb_url(value: str) -> str:
    url = value.strip().rstrip("/").removesuffix("/studies")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('specify the DICOMweb root, such as "https://pacs.example/dicom-web"')
    if parts.username or parts.query:
        raise ValueError(
            "the URL must not contain a login or a query. Use the keys username and password, or "
            "token"
        )
    return url


def _validate_issuer_url(value: str) -> str:
    # A trailing slash is kept, because the issuer must equal the claim "iss" exactly.
    url = value.strip().removesuffix("/.well-known/openid-configuration")
    parts = urlsplit(url)
    is_loopback_http = parts.scheme == "http" and is_loopback(parts.hostname or "")
    if not parts.hostname or not (parts.scheme == "https" or is_loopback_http):
        raise ValueError(
            'specify the provider\'s HTTPS issuer URL, such as "https://login.example/realms/main"'
        )
    return url


def _validate_database_url(value: SecretStr) -> SecretStr:
    url = value.get_secret_value().strip()
    if not re.match(r"postgres(ql)?(\+psycopg)?://", url):
        raise ValueError('specify "postgresql://USER@HOST/DATABASE", or omit the key to use SQLite')
    return SecretStr(url)


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


# Annotations that make a field accept more spellings.
CaseInsensitive = BeforeValidator(_normalize_case)
StringOrList = BeforeValidator(_wrap_string_in_list)

AETitle = Annotated[str, AfterValidator(_validate_ae_title)]
Host = Annotated[str, AfterValidator(_validate_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
Network = Annotated[ipaddress.IPv4Network | ipaddress.IPv6Network, BeforeValidator(_parse_network)]
ResolvedPath = Annotated[Path, AfterValidator(resolve_path)]
PositiveNumber = Annotated[float, Field(gt=0, le=1e6)]
PeerName = Annotated[str, Field(min_length=1, max_length=64)]
ReportKindName = Annotated[Literal["sr", "sc"], CaseInsensitive]
DatabaseUrl = Annotated[SecretStr, AfterValidator(_validate_database_url)]
DicomWebUrl = Annotated[str, AfterValidator(_validate_dicomweb_url)]
IssuerUrl = Annotated[str, AfterValidator(_validate_issuer_url)]
StudyPattern = Annotated[re.Pattern[str], BeforeValidator(_compile_pattern)]
