"""The client of the hospital's OpenID Connect provider, and the mapping of groups to roles."""

from typing import Any

from toponode.errors import NodeError
from toponode.settings.schema import ClientTls, OidcSettings
from toponode.settings.tls import get_client_context
from toponode_db.accounts import UserRole

_HTTP_TIMEOUT_SECONDS = 10.0

type Claims = dict[str, Any]


async def create_oidc_client(oidc_settings: OidcSettings) -> Any:
    """Return an Authlib client that has loaded and checked the provider's metadata.

    Each login creates a new client, so that a change of the provider's keys needs no restart.
    """
    from authlib.integrations.starlette_client import OAuth

    issuer = oidc_settings.issuer
    client = OAuth().register(
        "provider",
        client_id=oidc_settings.client_id,
        client_secret=oidc_settings.get_secret("client_secret"),
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(dict.fromkeys(("openid", *oidc_settings.scopes))),
            "code_challenge_method": "S256",
            "verify": get_client_context(ClientTls(ca=oidc_settings.ca)),
            "timeout": _HTTP_TIMEOUT_SECONDS,
            "trust_env": False,
        },
    )
    try:
        reported_issuer = (await client.load_server_metadata()).get("issuer")
    except Exception as error:  # Authlib passes on the errors of its HTTP client and JSON decoder.
        raise NodeError(
            f"The OpenID Connect metadata of {issuer} cannot be loaded ({error}). "
            "Check the provider and the settings in console.oidc."
        ) from error
    if reported_issuer != issuer:
        raise NodeError(
            f"The provider reports the issuer {reported_issuer}, but console.oidc.issuer is "
            f"{issuer}. Set console.oidc.issuer to the exact value that the provider reports."
        )
    return client


async def fetch_claims(request: Any, oidc_settings: OidcSettings) -> Claims:
    """Exchange the authorization code in `request` for the user's verified claims.

    Authlib checks the state, the signature, the nonce and the validity period. If the ID token
    lacks the groups claim, the claims from the UserInfo endpoint are added.
    """
    client = await create_oidc_client(oidc_settings)
    claims_options = {
        "iss": {"essential": True, "value": oidc_settings.issuer},
        "aud": {"essential": True, "value": oidc_settings.client_id},
    }
    token = await client.authorize_access_token(request, claims_options=claims_options)
    if "id_token" not in token:
        raise NodeError(
            "The provider returned no ID token. Allow the scope openid for this client there."
        )
    claims = dict(token["userinfo"])
    has_groups = _get_groups_claim(claims, oidc_settings.groups_claim) is not None
    if not has_groups and "userinfo_endpoint" in client.server_metadata:
        user_info = await client.userinfo(token=token)
        if user_info.get("sub") == claims["sub"]:
            claims = dict(user_info) | claims
    return claims


def get_user_role(claims: Claims, oidc_settings: OidcSettings) -> UserRole | None:
    """Return the highest role that the user's groups grant, or None if they grant no access."""
    groups_claim = _get_groups_claim(claims, oidc_settings.groups_claim)
    groups = groups_claim if isinstance(groups_claim, list) else [groups_claim]
    if any(group in groups for group in oidc_settings.operators):
        return UserRole.OPERATOR
    if any(group in groups for group in oidc_settings.viewers):
        return UserRole.VIEWER
    return None


def _get_groups_claim(claims: Claims, claim_name: str) -> object:
    """Return the value of a claim, whose name can be a dotted path such as realm_access.roles."""
    if claim_name in claims:
        return claims[claim_name]
    value: object = claims
    for key in claim_name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
