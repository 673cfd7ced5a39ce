package oauth

import (
	"context"
	"net/url"
	"slices"
	"strings"
)

// IssuerMetadata is the part of RFC 8414 section 2 that a client acts on.
type IssuerMetadata struct {
	Issuer                 string      `json:"issuer"`
	AuthorizationEndpoint  string      `json:"authorization_endpoint,omitempty"`
	TokenEndpoint          string      `json:"token_endpoint"`
	RegistrationEndpoint   string      `json:"registration_endpoint,omitempty"`
	RevocationEndpoint     string      `json:"revocation_endpoint,omitempty"`
	PushEndpoint           string      `json:"pushed_authorization_request_endpoint,omitempty"`
	UserInfoEndpoint       string      `json:"userinfo_endpoint,omitempty"`
	KeysURL                string      `json:"jwks_uri,omitempty"`
	Scopes                 LenientList `json:"scopes_supported,omitempty"`
	GrantTypes             LenientList `json:"grant_types_supported,omitempty"`
	AuthMethods            LenientList `json:"token_endpoint_auth_methods_supported,omitempty"`
	ChallengeMethods       LenientList `json:"code_challenge_methods_supported,omitempty"`
	SupportsIssParameter   LenientBool `json:"authorization_response_iss_parameter_supported,omitempty"`
	SupportsClientDocument LenientBool `json:"client_id_metadata_document_supported,omitempty"`
	RequiresPush           LenientBool `json:"require_pushed_authorization_requests,omitempty"`
}

// SupportsRefresh is false only for an issuer that lists grant types without refresh_token.
func (m IssuerMetadata) SupportsRefresh() bool {
	return len(m.GrantTypes) == 0 || slices.Contains(m.GrantTypes, "refresh_token")
}

// FetchIssuerMetadata fetches an issuer's metadata by RFC 8414, then by OpenID discovery,
// in the order that the MCP specification gives. checkName validates the issuer that
// a document names.
func (c HTTPClient) FetchIssuerMetadata(ctx context.Context, issuer string, checkName func(name string) error) (FetchResult[IssuerMetadata], error) {
	return c.discoverIssuer(ctx, issuer, false, checkName)
}

func (c HTTPClient) discoverIssuer(ctx context.Context, issuer string, openIDFirst bool, checkName func(name string) error) (FetchResult[IssuerMetadata], error) {
	u, err := url.Parse(issuer)
	if err != nil || u.Host == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return FetchResult[IssuerMetadata]{}, newError(KindRejected, "the issuer %s must be an absolute URL with no user information, query or fragment", Quote(issuer))
	}
	origin, path := GetOrigin(u), strings.TrimSuffix(u.EscapedPath(), "/")
	urls := []string{
		origin + "/.well-known/oauth-authorization-server" + path,
		origin + "/.well-known/openid-configuration" + path,
		origin + path + "/.well-known/openid-configuration",
	}
	if openIDFirst {
		slices.Reverse(urls)
	}
	return c.fetchFirstDocument(ctx, urls, func(m IssuerMetadata) *Error {
		if m.TokenEndpoint == "" && (!openIDFirst || m.KeysURL == "") { // some providers only sign
			return &Error{Kind: KindNotFound}
		}
		if err := checkName(m.Issuer); err != nil {
			return newError(KindRejected, "%v", err)
		}
		return nil
	})
}

// FetchProviderMetadata is FetchIssuerMetadata for an identity provider that the operator named in
// setting. OpenID discovery comes first: RFC 8414 metadata need not name keys or UserInfo.
func (c HTTPClient) FetchProviderMetadata(ctx context.Context, issuer, setting string) (FetchResult[IssuerMetadata], error) {
	return c.discoverIssuer(ctx, issuer, true, func(name string) error {
		if !IsSameIssuer(name, issuer) {
			return newError(KindRejected, "`%s` is %s, but its metadata names %s", setting, Quote(issuer), Quote(name))
		}
		return nil
	})
}
