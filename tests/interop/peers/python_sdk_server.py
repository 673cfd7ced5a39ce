"""An MCP server of the official Python SDK that is its own issuer, with the one tool whoami.

The SDK implements every OAuth endpoint. This file supplies the storage and the login page.
"""

import asyncio
import secrets
import time

from deployments import READ_SCOPE, WRITE_SCOPE, create_parser, serve_apps
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.fastmcp import FastMCP
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import AnyHttpUrl
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

TTL_SECONDS = 3600


class MemoryProvider(OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]):
    """Stores clients and tokens in memory. Codes and refresh tokens are single-use."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.clients: dict[str, OAuthClientInformationFull] = {}
        self.pending_logins: dict[str, tuple[str, AuthorizationParams]] = {}
        self.codes: dict[str, AuthorizationCode] = {}
        self.access_tokens: dict[str, AccessToken] = {}
        self.refresh_tokens: dict[str, RefreshToken] = {}

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        return self.clients.get(client_id)

    async def register_client(self, client_info: OAuthClientInformationFull) -> None:
        self.clients[str(client_info.client_id)] = client_info

    async def authorize(self, client: OAuthClientInformationFull, params: AuthorizationParams) -> str:
        login_id = secrets.token_urlsafe()
        self.pending_logins[login_id] = (str(client.client_id), params)
        return f"{self.origin}/login?id={login_id}"

    async def handle_login(self, request: Request) -> Response:
        """Grants every requested scope to the user that the app_user cookie names."""
        client_id, params = self.pending_logins.pop(request.query_params["id"])
        code = secrets.token_urlsafe()
        self.codes[code] = AuthorizationCode(
            code=code,
            client_id=client_id,
            subject=request.cookies["app_user"],
            scopes=params.scopes or [],
            expires_at=time.time() + TTL_SECONDS,
            **params.model_dump(exclude={"state", "scopes"}),
        )
        return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state), 302)

    async def load_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: str
    ) -> AuthorizationCode | None:
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        del self.codes[authorization_code.code]
        return self.issue_tokens(authorization_code, authorization_code.scopes)

    async def load_refresh_token(self, client: OAuthClientInformationFull, refresh_token: str) -> RefreshToken | None:
        return self.refresh_tokens.get(refresh_token)

    async def exchange_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        del self.refresh_tokens[refresh_token.token]
        return self.issue_tokens(refresh_token, scopes)

    async def load_access_token(self, token: str) -> AccessToken | None:
        return self.access_tokens.get(token)

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        self.access_tokens.pop(token.token, None)
        self.refresh_tokens.pop(token.token, None)

    def issue_tokens(self, grant: AuthorizationCode | RefreshToken, scopes: list[str]) -> OAuthToken:
        access_token, refresh_token = secrets.token_urlsafe(), secrets.token_urlsafe()
        self.access_tokens[access_token] = AccessToken(
            token=access_token,
            client_id=grant.client_id,
            subject=grant.subject,
            scopes=scopes,
            expires_at=int(time.time()) + TTL_SECONDS,
        )
        self.refresh_tokens[refresh_token] = RefreshToken(
            token=refresh_token, client_id=grant.client_id, subject=grant.subject, scopes=scopes
        )
        return OAuthToken(
            access_token=access_token,
            refresh_token=refresh_token,
            expires_in=TTL_SECONDS,
            scope=" ".join(scopes) or None,
        )


def get_account() -> str:
    token = get_access_token()
    assert token is not None and token.subject is not None
    return token.subject


def create_app(provider: MemoryProvider, required_scopes: list[str] | None) -> ASGIApp:
    settings = AuthSettings(
        issuer_url=AnyHttpUrl(provider.origin),
        resource_server_url=AnyHttpUrl(f"{provider.origin}/mcp"),
        client_registration_options=ClientRegistrationOptions(enabled=True),
        revocation_options=RevocationOptions(enabled=True),
        required_scopes=required_scopes,
    )
    server = FastMCP("notes", auth=settings, auth_server_provider=provider)
    server.add_tool(get_account, name="whoami")
    server.custom_route("/login", methods=["GET"])(provider.handle_login)
    return server.streamable_http_app()


def main() -> None:
    parser = create_parser()
    parser.add_argument("--no-scopes", action="store_true", help="serve one deployment, without required_scopes")
    arguments = parser.parse_args()
    provider = MemoryProvider(arguments.origin)
    if arguments.no_scopes:
        apps_by_port = {arguments.initial_port: create_app(provider, None)}
    else:
        apps_by_port = {
            arguments.initial_port: create_app(provider, [READ_SCOPE]),
            arguments.upgraded_port: create_app(provider, [READ_SCOPE, WRITE_SCOPE]),
        }
    asyncio.run(serve_apps(apps_by_port))


if __name__ == "__main__":
    main()
