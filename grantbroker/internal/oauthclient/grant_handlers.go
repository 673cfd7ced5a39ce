package oauthclient

import (
	"context"
	"net/url"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/config"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

// The values of grant_type that other packages send.
const (
	GrantTypeAuthorizationCode = "authorization_code"
	GrantTypeRefreshToken      = "refresh_token"
)

//nolint:gosec // These are identifiers, not credentials.
const (
	grantTypeJWTBearer     = "urn:ietf:params:oauth:grant-type:jwt-bearer"
	grantTypeTokenExchange = "urn:ietf:params:oauth:grant-type:token-exchange"
	tokenTypePrefix        = "urn:ietf:params:oauth:token-type:"
)

const (
	providerMetadataTimeout = 10 * time.Second
	// providerRetryInterval is how long the last valid metadata is used after a failed fetch.
	providerRetryInterval = 10 * time.Second
)

// A grantHandler is all that differs between the token requests of grants.
type grantHandler struct {
	// grantTypes are those of its requests. The last one yields the access token.
	grantTypes []string
	// buildParams returns that request's own parameters, for an automatic grant. It runs under the lease.
	buildParams func(context.Context, *automaticSource, *record.Grant, record.Trigger) (url.Values, error)
}

var grantHandlers = map[config.Grant]grantHandler{
	config.AuthorizationCode: {grantTypes: []string{GrantTypeRefreshToken}},
	config.ClientCredentials: {[]string{"client_credentials"}, buildClientCredentialsParams},
	config.JWTBearer:         {[]string{grantTypeJWTBearer}, buildJWTBearerParams},
	config.TokenExchange:     {[]string{grantTypeTokenExchange}, buildTokenExchangeParams},
	config.OnBehalfOf:        {[]string{grantTypeJWTBearer}, buildOnBehalfOfParams},
	config.IDJAG:             {[]string{grantTypeTokenExchange, grantTypeJWTBearer}, buildIDJAGParams},
}

// RFC 6749 section 4.4.
func buildClientCredentialsParams(context.Context, *automaticSource, *record.Grant, record.Trigger) (url.Values, error) {
	return url.Values{}, nil
}

// RFC 7523 section 2.1. The file is read each time, since projected tokens rotate.
func buildJWTBearerParams(_ context.Context, source *automaticSource, _ *record.Grant, _ record.Trigger) (url.Values, error) {
	assertion, err := secretfile.Read(source.client.cfg.GrantFile)
	if err != nil {
		return nil, errcode.NewUnreadableSetting("the file of `grant jwt_bearer`", err)
	}
	return url.Values{"assertion": {assertion}}, nil
}

// RFC 8693 section 2.1.
func buildTokenExchangeParams(_ context.Context, source *automaticSource, _ *record.Grant, _ record.Trigger) (url.Values, error) {
	params := url.Values{"subject_token": {source.subject.JWT}}
	if !source.client.cfg.TokenParams.Has("subject_token_type") {
		params.Set("subject_token_type", tokenTypePrefix+"access_token")
	}
	return params, nil
}

// Entra rejects RFC 8693, and takes the user's JWT as an RFC 7523 assertion.
func buildOnBehalfOfParams(_ context.Context, source *automaticSource, _ *record.Grant, _ record.Trigger) (url.Values, error) {
	return url.Values{"assertion": {source.subject.JWT}, "requested_token_use": {"on_behalf_of"}}, nil
}

// buildIDJAGParams gets an identity assertion from the company's identity provider, to be
// redeemed at the server's issuer (MCP's enterprise-managed authorization).
func buildIDJAGParams(ctx context.Context, source *automaticSource, grant *record.Grant, trigger record.Trigger) (url.Values, error) {
	c := source.client
	provider, err := c.providerTask.Do(ctx, c.deps.Group, errcode.StepDiscovery, c.fetchProviderMetadata)
	if err != nil {
		return nil, err
	}
	request := oauth.TokenRequest{
		Endpoint: provider.TokenEndpoint, GrantType: grantTypeTokenExchange, Resource: grant.Resource, Scopes: grant.RequestedScopes, AnyTokenType: true,
		Client: oauth.Client{ID: c.cfg.IDPClientID, Method: oauth.MethodNone},
		Params: url.Values{
			"subject_token":        {source.subject.JWT},
			"subject_token_type":   {tokenTypePrefix + "id_token"},
			"requested_token_type": {tokenTypePrefix + "id-jag"},
			"audience":             {source.discovered.Metadata.Issuer},
		},
	}
	if c.cfg.IDPClientSecret != nil {
		secret, err := c.cfg.IDPClientSecret()
		if err != nil {
			return nil, errcode.NewUnreadableSetting("`idp_client_secret`", err)
		}
		request.Client.Secret, request.Client.Method = oauth.Secret(secret), provider.SelectSecretMethod()
	}
	assertion, err := source.subject.rejectEchoedSubject(c.sendTokenRequest(ctx, request, trigger))
	if err != nil {
		return nil, err
	}
	return url.Values{"assertion": {string(assertion.AccessToken)}}, nil
}

func (c *Client) fetchProviderMetadata(ctx context.Context) (*oauth.IssuerMetadata, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, providerMetadataTimeout)
	defer cancel()
	fetched, err := c.deps.HTTPClient.FetchProviderMetadata(ctx, c.cfg.IDPIssuer, "idp_issuer")
	if err == nil {
		c.lastProviderMetadata.Store(&fetched.Document)
		return &fetched.Document, fetched.TTL, nil
	}
	if last := c.lastProviderMetadata.Load(); last != nil {
		return last, providerRetryInterval, nil
	}
	return nil, time.Second, errcode.FromOAuth(errcode.StepDiscovery, err, "check `idp_issuer`")
}
