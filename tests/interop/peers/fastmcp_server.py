"""A FastMCP server behind OAuthProxy, with the one tool whoami.

Both deployments use OAuthProxy's default storage under HOME, so they share clients and tokens.
"""

import argparse
import asyncio

from deployments import READ_SCOPE, WRITE_SCOPE, create_parser, serve_apps
from fastmcp import FastMCP
from fastmcp.server.auth import AccessToken, OAuthProxy, TokenVerifier
from fastmcp.server.auth.providers.introspection import IntrospectionTokenVerifier
from fastmcp.server.dependencies import get_access_token
from starlette.types import ASGIApp

# OPTIONAL_SCOPE makes valid_scopes wider than the default scopes of a registration.
OPTIONAL_SCOPE = "notes:search"


class DeferredScopeVerifier(TokenVerifier):
    """Leaves required_scopes to FastMCP's middleware, which answers 403 insufficient_scope.

    The built-in verifiers treat a token without a required scope as invalid, which is a 401.
    """

    def __init__(self, verifier: TokenVerifier, required_scopes: list[str]) -> None:
        super().__init__(required_scopes=required_scopes)
        self.verifier = verifier

    async def verify_token(self, token: str) -> AccessToken | None:
        return await self.verifier.verify_token(token)


def get_account() -> str:
    token = get_access_token()
    assert token is not None
    return str(token.claims["sub"])


def create_app(arguments: argparse.Namespace, required_scopes: list[str]) -> ASGIApp:
    verifier: TokenVerifier = IntrospectionTokenVerifier(
        introspection_url=f"{arguments.issuer}/introspect",
        client_id=arguments.client_id,
        client_secret=arguments.client_secret,
        required_scopes=None if arguments.defer_scope_check else required_scopes,
    )
    if arguments.defer_scope_check:
        verifier = DeferredScopeVerifier(verifier, required_scopes)
    proxy = OAuthProxy(
        base_url=arguments.origin,
        token_verifier=verifier,
        valid_scopes=[*required_scopes, OPTIONAL_SCOPE],
        upstream_client_id=arguments.client_id,
        upstream_client_secret=arguments.client_secret,
        upstream_authorization_endpoint=f"{arguments.issuer}/authorize",
        upstream_token_endpoint=f"{arguments.issuer}/token",
        upstream_revocation_endpoint=f"{arguments.issuer}/revoke",
        # OAuthProxy forwards resource in the authorization request only. The issuer requires it in both.
        extra_token_params={"resource": f"{arguments.origin}/mcp"},
    )
    server = FastMCP("notes", auth=proxy)
    server.tool(get_account, name="whoami")
    return server.http_app()


def main() -> None:
    parser = create_parser()
    parser.add_argument("--issuer", required=True, help="the URL of the upstream provider")
    parser.add_argument("--client-id", required=True)
    parser.add_argument("--client-secret", required=True)
    parser.add_argument("--defer-scope-check", action="store_true", help="use DeferredScopeVerifier")
    arguments = parser.parse_args()
    apps_by_port = {
        arguments.initial_port: create_app(arguments, [READ_SCOPE]),
        arguments.upgraded_port: create_app(arguments, [READ_SCOPE, WRITE_SCOPE]),
    }
    asyncio.run(serve_apps(apps_by_port))


if __name__ == "__main__":
    main()
