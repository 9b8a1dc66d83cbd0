"""The schema of the settings file. Field names are the TOML keys that docs/settings.md lists."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    SecretStr,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from toponode.errors import SettingsError
from toponode.settings.enums import StudySelection
from toponode.settings.field_types import (
    AETitle,
    CaseInsensitive,
    DatabaseUrl,
    DicomWebUrl,
    Host,
    IssuerUrl,
    Network,
    PeerName,
    Port,
    PositiveNumber,
    ReportKindName,
    ResolvedPath,
    StringOrList,
    StudyPattern,
    parse_ip_address,
    resolve_path,
)
from toponode_db.backends.hosts import is_loopback
from toponode_model.enums import RuntimeName

# The tags of the two kinds of destination. pydantic includes the tag in an error's location.
DICOM_DESTINATION_TAG = "<dicom>"
WEB_DESTINATION_TAG = "<web>"

_MAX_WAIT_SECONDS = 7 * 24 * 3600
_MAX_RETENTION_DAYS = 36500


class Section(BaseModel):
    """The base class of every TOML table. A section is immutable, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)


class SectionWithSecrets(Section):
    """A section in which each secret KEY has an alternative KEY_env that names a variable."""

    def get_secret(self, key: str) -> str | None:
        """Return the secret `key`, from its environment variable or else from the settings file.

        The variable is read lazily, so commands that do not need the secret run without it.
        """
        if variable_name := getattr(self, f"{key}_env"):
            value = os.environ.get(variable_name, "").strip()
            if not value:
                raise SettingsError(
                    f"{key}_env names {variable_name}, which is not set. Set that environment "
                    "variable for the Toponode process."
                )
            return value
        value_in_file: SecretStr | None = getattr(self, key)
        return value_in_file.get_secret_value() if value_in_file else None


class ServerTls(Section):
    """Mutual TLS for the DICOM listener."""

    certificate: ResolvedPath
    key: ResolvedPath
    ca: ResolvedPath  # Each sender must present a certificate that this CA has signed.


class ClientTls(Section):
    """TLS for a connection that the node opens."""

    certificate: ResolvedPath | None = None
    key: ResolvedPath | None = None
    ca: ResolvedPath | None = None  # The default is the system's CA certificates.
    server_name: Host | None = None  # Expected in the peer's certificate. The default is its host.


class ConsoleTls(Section):
    """The certificate with which the console serves HTTPS."""

    certificate: ResolvedPath
    key: ResolvedPath


class ListenSettings(Section):
    """The section [listen]: the node's own AE title and DICOM address."""

    ae_title: AETitle = "TOPONODE"
    host: Host = "127.0.0.1"
    port: Port = 11112
    tls: ServerTls | None = None


class OidcSettings(SectionWithSecrets):
    """The section [console.oidc]: single sign-on through an OpenID Connect provider."""

    issuer: IssuerUrl
    client_id: str
    client_secret: SecretStr | None = None
    client_secret_env: str | None = None
    ca: ResolvedPath | None = None
    scopes: Annotated[tuple[str, ...], StringOrList] = ("profile",)
    groups_claim: str = "groups"
    operators: Annotated[tuple[str, ...], StringOrList] = ()  # Groups with the operator role.
    viewers: Annotated[tuple[str, ...], StringOrList] = ()  # Groups with the viewer role.

    @model_validator(mode="after")
    def _require_a_group(self) -> Self:
        if not (self.operators or self.viewers):
            raise ValueError(
                "no user could log in. List at least one group in operators or viewers"
            )
        return self


class ConsoleSettings(Section):
    """The section [console]: the web console and the JSON API."""

    enabled: bool = True
    host: Host = "127.0.0.1"
    port: Port = 8080
    tls: ConsoleTls | None = None
    proxy: Network | None = None  # The address of a reverse proxy that terminates HTTPS.
    idle_minutes: PositiveNumber = 30
    oidc: OidcSettings | None = None

    @property
    def is_secure(self) -> bool:
        """Whether browsers connect through HTTPS, to the console itself or to its proxy."""
        return bool(self.tls or self.proxy)

    @property
    def url(self) -> str:
        """The URL at which the console itself listens, regardless of any proxy."""
        scheme = "https" if self.tls else "http"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{scheme}://{host}:{self.port}/"

    @model_validator(mode="after")
    def _require_https_beyond_loopback(self) -> Self:
        if self.enabled and not (is_loopback(self.host) or self.is_secure):
            raise ValueError(
                f"with host {self.host}, passwords and patient data would cross the network in "
                "the clear. Set console.tls, or set console.proxy to the address of an HTTPS proxy"
            )
        return self


class ModelSettings(Section):
    """The section [model]: the bundles and the runtime that classify topograms."""

    bundle: Literal["demo"] | Path = "demo"
    shadow: Literal["demo"] | Path | None = None
    runtime: Annotated[RuntimeName, CaseInsensitive] = "auto"

    @field_validator("bundle", "shadow", mode="plain")
    @classmethod
    def _resolve_bundle_path(cls, value: object, info: ValidationInfo) -> str | Path | None:
        if not isinstance(value, str | Path | None):
            raise ValueError('specify the directory of a bundle, or "demo"')
        if value is None or value == "demo":
            return value
        return resolve_path(Path(value), info)


class LimitSettings(Section):
    """The section [limits]: resource limits and timeouts."""

    associations: Annotated[int, Field(ge=1, le=200)] = 100
    idle_seconds: PositiveNumber = 120
    queued_jobs: Annotated[int, Field(ge=1)] = 100_000
    job_seconds: Annotated[float, Field(ge=1, le=1e6)] = 60


class ReportSettings(Section):
    """The section [reports]: how long a study waits for its second patient position."""

    wait_seconds: Annotated[float, Field(ge=0, le=_MAX_WAIT_SECONDS)] = 900


class RetentionSettings(Section):
    """The section [retention]: how long the files of finished and of held jobs are kept."""

    days: Annotated[float, Field(gt=0, le=_MAX_RETENTION_DAYS)] = 90
    held_days: Annotated[float, Field(gt=0, le=_MAX_RETENTION_DAYS)] = 30


class BackupSettings(Section):
    """The section [backup]: scheduled backups of the database."""

    folder: ResolvedPath
    every_hours: PositiveNumber = 24
    keep: Annotated[int, Field(ge=1)] = 7  # The number of backups to retain.


class SyslogSettings(Section):
    """The section [audit.syslog]: the audit record repository that receives a copy of events."""

    host: Host
    port: Port = 6514
    tls: ClientTls = ClientTls()


class AuditSettings(Section):
    """The section [audit], which contains only the optional forwarding settings."""

    syslog: SyslogSettings | None = None


class Sender(Section):
    """One [[senders]] entry: a DICOM application entity that may send images."""

    ae_title: AETitle
    host: Network | None = None  # None allows any address.
    studies: Annotated[StudySelection, CaseInsensitive] = StudySelection.COLONOGRAPHY

    def matches(self, ae_title: str, address: str) -> bool:
        """Return True if this entry allows the calling `ae_title` to connect from `address`."""
        return ae_title == self.ae_title and (
            self.host is None or parse_ip_address(address) in self.host
        )


class Peer(Section):
    """A DICOM application entity with which the node opens associations."""

    name: PeerName
    ae_title: AETitle
    host: Host
    port: Port
    tls: ClientTls | None = None


class Source(Peer):
    """One [[sources]] entry: a PACS from which backfill and polling retrieve topograms."""

    retrieve: Annotated[Literal["move", "get"], CaseInsensitive] = "move"
    studies: Annotated[StudySelection, CaseInsensitive] = StudySelection.COLONOGRAPHY
    every_minutes: PositiveNumber | None = None  # The polling interval. None disables polling.


class BaseDestination(Section):
    """The keys of a [[destinations]] entry that select its reports, for either protocol."""

    name: PeerName
    reports: Annotated[tuple[ReportKindName, ...], StringOrList] = ("sr", "sc")
    senders: Annotated[tuple[AETitle, ...] | None, StringOrList] = None  # None selects all.
    research_archive: bool = False
    deidentify: bool = False

    @model_validator(mode="after")
    def _require_research_archive_for_deidentify(self) -> Self:
        if self.deidentify and not self.research_archive:
            raise ValueError(
                "deidentify applies only to a research archive. Also set research_archive = true"
            )
        return self

    @field_validator("reports", "senders")
    @classmethod
    def _deduplicate_nonempty_list(cls, values: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if values is None:
            return None
        if not values:
            raise ValueError("with an empty list, nothing would be sent. Omit the key to send all")
        return tuple(dict.fromkeys(values))


class DicomDestination(BaseDestination, Peer):
    """A [[destinations]] entry without a `url`, which receives reports through C-STORE."""

    commitment: bool = False


class WebDestination(BaseDestination, SectionWithSecrets):
    """A [[destinations]] entry with a `url`, which receives reports through STOW-RS."""

    url: DicomWebUrl
    tls: ClientTls | None = None
    token: SecretStr | None = None
    token_env: str | None = None
    username: str | None = None
    password: SecretStr | None = None
    password_env: str | None = None

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        has_password = bool(self.password or self.password_env)
        if bool(self.username) != has_password:
            raise ValueError("specify both a username and a password (or password_env), or neither")
        url_parts = urlsplit(self.url)
        has_secret = has_password or bool(self.token or self.token_env)
        sends_secret_over_network = has_secret and not is_loopback(url_parts.hostname or "")
        if url_parts.scheme == "http" and (self.tls or sends_secret_over_network):
            raise ValueError(
                "http would send the reports and any credentials unencrypted. Start the url with "
                "https"
            )
        return self


Destination = DicomDestination | WebDestination


def _get_destination_tag(value: object) -> str:
    """Select the class for `value`, which is a TOML table or an already validated section."""
    has_url = isinstance(value, WebDestination) or (isinstance(value, dict) and "url" in value)
    return WEB_DESTINATION_TAG if has_url else DICOM_DESTINATION_TAG


_TaggedDestination = Annotated[
    Annotated[DicomDestination, Tag(DICOM_DESTINATION_TAG)]
    | Annotated[WebDestination, Tag(WEB_DESTINATION_TAG)],
    Discriminator(_get_destination_tag),
]


def _check_unique_names(key: str, entries: Sequence[Source | Destination]) -> None:
    used_names = set()
    for number, entry in enumerate(entries, start=1):
        if entry.name in used_names:
            raise ValueError(
                f"{key}[{number}].name: {entry.name!r} is used twice. Give each entry a unique name"
            )
        used_names.add(entry.name)


class Settings(Section):
    """The whole settings file."""

    data_dir: ResolvedPath = Path("data")
    database_url: DatabaseUrl | None = None
    colonography_patterns: Annotated[tuple[StudyPattern, ...], StringOrList] = ()
    listen: ListenSettings = ListenSettings()
    console: ConsoleSettings = ConsoleSettings()
    model: ModelSettings = ModelSettings()
    limits: LimitSettings = LimitSettings()
    reports: ReportSettings = ReportSettings()
    retention: RetentionSettings = RetentionSettings()
    backup: BackupSettings | None = None
    audit: AuditSettings = AuditSettings()
    senders: Sequence[Sender] = ()
    sources: Sequence[Source] = ()
    destinations: Sequence[_TaggedDestination] = ()

    @property
    def dicom_destinations(self) -> list[DicomDestination]:
        """The destinations that receive reports through C-STORE."""
        return [entry for entry in self.destinations if isinstance(entry, DicomDestination)]

    def find_sender(self, ae_title: str, address: str) -> Sender | None:
        """Return the first [[senders]] entry that allows `ae_title` to connect from `address`."""
        return next((entry for entry in self.senders if entry.matches(ae_title, address)), None)

    @model_validator(mode="after")
    def _validate_names_and_references(self) -> Self:
        _check_unique_names("sources", self.sources)
        _check_unique_names("destinations", self.destinations)
        known_ae_titles = {sender.ae_title for sender in self.senders}
        known_ae_titles |= {source.ae_title for source in self.sources}
        for number, destination in enumerate(self.destinations, start=1):
            if unknown_ae_titles := set(destination.senders or ()) - known_ae_titles:
                raise ValueError(
                    f"destinations[{number}].senders: {min(unknown_ae_titles)!r} is not the "
                    "ae_title of any [[senders]] or [[sources]] entry. Correct it, or add that "
                    "sender"
                )
        return self
