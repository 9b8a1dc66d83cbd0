"""Loading the settings file, and the error messages for invalid settings."""

import re

import pytest

from toponode.errors import SettingsError
from toponode.settings.keys import list_secret_keys
from toponode.settings.loader import TEMPLATE_PATH, load_settings

DICOM_DESTINATION = (
    '[[destinations]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nport = 104\n'
)
WEB_DESTINATION = '[[destinations]]\nname = "web"\nurl = "http://pacs.example/dicom-web"\n'
OIDC_SECTION = '[console.oidc]\nissuer = "https://login.example"\nclient_id = "a"\nviewers = "b"\n'

NUMERIC_SECRET = 8675309
# Each document ends in the section of its key, so that a test can append a value for that key.
DOCUMENTS_BY_SECRET_KEY = {
    "database_url": "",
    "console.oidc.client_secret": OIDC_SECTION,
    "destinations.token": WEB_DESTINATION,
    "destinations.password": WEB_DESTINATION,
}


def load_from_text(directory, text, encoding="utf-8"):
    path = directory / "toponode.toml"
    path.write_text(text, encoding)
    return load_settings(path)


def get_error_details(directory, text):
    """Return the error message for `text` without its first line, which has the file's path."""
    with pytest.raises(SettingsError) as raised:
        load_from_text(directory, text)
    return str(raised.value).partition("\n")[2]


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_template_allows_storescu_from_loopback(address):
    assert load_settings(TEMPLATE_PATH).find_sender("STORESCU", address) is not None


@pytest.mark.parametrize(("ae_title", "address"), [("STORESCU", "127.0.0.2"), ("S", "127.0.0.1")])
def test_template_rejects_other_senders(ae_title, address):
    assert load_settings(TEMPLATE_PATH).find_sender(ae_title, address) is None


def test_template_is_valid_with_all_examples_uncommented(tmp_path):
    uncommented_text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", TEMPLATE_PATH.read_text())

    settings = load_from_text(tmp_path, uncommented_text)

    assert not settings.destinations[0].research_archive
    assert settings.colonography_patterns


def test_load_settings_resolves_paths_against_settings_directory(tmp_path):
    settings = load_from_text(tmp_path, '[model]\nbundle = "bundles/one"')

    assert settings.data_dir == tmp_path / "data"
    assert settings.model.bundle == tmp_path / "bundles/one"


def test_load_settings_accepts_windows_encoding(tmp_path):
    text = DICOM_DESTINATION.replace("\n", "\r\n")

    settings = load_from_text(tmp_path, text, "utf-8-sig")

    assert settings.destinations[0].port == 104


def test_load_settings_normalizes_spelling_of_values(tmp_path):
    text = f'[[senders]]\nae_title = " CT1 "\nstudies = "All"\n{DICOM_DESTINATION}reports = "SC"\n'

    settings = load_from_text(tmp_path, text)

    assert settings.senders[0].ae_title == "CT1"
    assert settings.senders[0].studies == "all"
    assert settings.destinations[0].reports == ("sc",)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[listen]\nprot = 1", "listen.prot is not a setting. Did you mean port?"),
        ("[Listen]\nport = 1", "Did you mean listen?"),
        ('[listen]\ndata_dir = "x"', "It belongs above the first section"),
        ("port = 104", "It belongs under listen"),
        (
            "[listen]\nport = 70000",
            "listen.port is 70000: the value should be less than or equal to 65535",
        ),
        ('[listen]\nae_title = "A_TITLE_THAT_IS_TOO_LONG"', "1 to 16 ASCII characters"),
        ('[listen]\nae_title = "A\\\\B"', "no backslash"),
        ('[listen]\nhost = "pacs:104"', "no port or scheme"),
        ('[model]\nruntime = "gpu"', "'auto', 'onnx', 'keras', "),
        ('[senders]\nae_title = "CT"', "start each entry with [[senders]]"),
        ('senders = "CT"', "start each entry with [[senders]]"),
        (
            '[[senders]]\nae_title = "CT"\nhost = "ct.example"',
            "senders[1].host is 'ct.example': specify an IP address",
        ),
        ('[[destinations]]\nname = "pacs"', "destinations[1].ae_title is missing"),
        (DICOM_DESTINATION + "research_archiv = true", "Did you mean research_archive?"),
        (DICOM_DESTINATION + "reports = []", "nothing would be sent"),
        (DICOM_DESTINATION + 'reports = ["pdf"]', "destinations[1].reports[1] is 'pdf'"),
        (DICOM_DESTINATION + 'senders = ["CT9"]', "'CT9' is not the ae_title of any"),
        (DICOM_DESTINATION + DICOM_DESTINATION, "destinations[2].name: 'pacs' is used twice"),
        (DICOM_DESTINATION + 'token = "x"', "does not apply to a destination without a url"),
        (
            WEB_DESTINATION + "port = 1",
            "destinations[1].port does not apply to a destination with a url",
        ),
        (
            WEB_DESTINATION + 'token = "x"',
            "destinations[1]: http would send the reports and any credentials unencrypted",
        ),
        (WEB_DESTINATION + 'username = "x"', "a username and a password"),
        (
            WEB_DESTINATION.replace("//", "//user:x@"),
            "destinations[1].url: the URL must not contain a login",
        ),
        ('[listen.tls]\ncertificate = "a"\nkey = "b"', "listen.tls.ca is missing"),
        ('colonography_patterns = ["("]', "not a regular expression"),
        ('colonography_patterns = ["a|"]', "matches every study"),
        ("[listen]\nae_title = TOPO", "line 2"),
    ],
)
def test_load_settings_explains_invalid_value(tmp_path, text, expected_message):
    with pytest.raises(SettingsError, match=re.escape(expected_message)):
        load_from_text(tmp_path, text)


def test_list_secret_keys_finds_every_secret_field():
    assert set(list_secret_keys()) == set(DOCUMENTS_BY_SECRET_KEY)


@pytest.mark.parametrize("value", [NUMERIC_SECRET, [str(NUMERIC_SECRET)]], ids=["number", "list"])
@pytest.mark.parametrize("key", DOCUMENTS_BY_SECRET_KEY)
def test_settings_error_omits_value_of_secret_key(tmp_path, key, value):
    name = key.rpartition(".")[2]

    error_details = get_error_details(tmp_path, f"{DOCUMENTS_BY_SECRET_KEY[key]}{name} = {value}")

    assert f"{name}: " in error_details
    assert str(NUMERIC_SECRET) not in error_details


def test_settings_error_omits_secret_pasted_into_env_key(tmp_path):
    error_details = get_error_details(
        tmp_path, f"{OIDC_SECTION}client_secret_env = {NUMERIC_SECRET}"
    )

    assert "console.oidc.client_secret_env: " in error_details
    assert str(NUMERIC_SECRET) not in error_details
