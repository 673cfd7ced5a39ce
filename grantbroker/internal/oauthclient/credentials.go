package oauthclient

import (
	"cmp"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/discovery"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

// GetConfiguredClient returns the client that the settings name, without its secret.
func (c *Client) GetConfiguredClient(discovered *discovery.Result) record.Client {
	method := oauth.MethodNone
	switch {
	case c.cfg.PrivateKeyFile != "":
		method = oauth.MethodPrivateKeyJWT
	case c.cfg.ClientSecret != nil && discovered.Metadata.SelectSecretMethod() == oauth.MethodBasic:
		method = oauth.MethodBasic
	case c.cfg.ClientSecret != nil:
		method = oauth.MethodPost
	}
	return record.Client{ID: c.cfg.ClientID, Method: method, Source: record.ClientConfigured, RedirectURI: c.cfg.RedirectURI}
}

// LoadCredentials adds the current secret or key to client. A grant is only ever refreshed
// with the client that it came from.
func (c *Client) LoadCredentials(client record.Client) (oauth.Client, error) {
	credentials := client.Client
	switch {
	case client.Source != record.ClientConfigured:
		credentials.Method = c.SelectRegisteredMethod(client)
	case client.ID != c.cfg.ClientID && client.Method != oauth.MethodNone:
		// The grant is kept, and works again if the setting is changed back.
		return oauth.Client{}, errcode.New(errcode.ConsentRequired, errcode.StepCall, "the grant was made for the client %s, which `client_id` no longer names", oauth.Quote(client.ID))
	case client.ID != c.cfg.ClientID: // a public client needs nothing from the settings
	case c.cfg.PrivateKeyFile != "":
		return c.loadKeyCredentials()
	case c.cfg.ClientSecret == nil:
		credentials.Method = oauth.MethodNone
	default:
		secret, err := c.cfg.ClientSecret()
		if err != nil {
			return oauth.Client{}, errcode.NewUnreadableSetting("`client_secret`", err)
		}
		if credentials.Method != oauth.MethodPost && credentials.Method.StandardName() != oauth.MethodBasic {
			credentials.Method = oauth.MethodBasic
		}
		credentials.Secret, credentials.Method = oauth.Secret(secret), cmp.Or(c.cfg.GetClientMethod(), credentials.Method)
	}
	return credentials, nil
}

// SelectRegisteredMethod applies client_auth to a client that is not the configured one, unless
// there is a configured one for the setting to refer to.
func (c *Client) SelectRegisteredMethod(client record.Client) oauth.Method {
	override := c.cfg.GetClientMethod()
	if c.cfg.ClientID == "" && client.Secret != "" && override != oauth.MethodNone {
		return cmp.Or(override, client.Method)
	}
	return client.Method
}

// ListMethodsToTry returns the authentication methods to try in turn. An issuer's metadata can
// list one that it does not accept, so there are several until the client has worked, unless
// client_auth is set.
func (c *Client) ListMethodsToTry(credentials oauth.Client, source record.ClientSource, hasWorked bool) []oauth.Method {
	if hasWorked || c.cfg.ClientAuth != "" {
		return []oauth.Method{credentials.Method}
	}
	return credentials.ListMethods(source == record.ClientRegistered)
}

func (c *Client) loadKeyCredentials() (oauth.Client, error) {
	credentials := oauth.Client{ID: c.cfg.ClientID, Method: cmp.Or(c.cfg.GetClientMethod(), oauth.MethodPrivateKeyJWT), Issuer: c.cfg.Issuer}
	if discovered := c.deps.Resolver.Peek(); discovered != nil {
		credentials.Issuer = discovered.Metadata.Issuer // in the issuer's own spelling
	}
	pem, err := secretfile.Read(c.cfg.PrivateKeyFile)
	if err == nil {
		credentials.Key, err = oauth.ParseAssertionKey(pem, c.cfg.PrivateKeyID)
	}
	if err != nil {
		return oauth.Client{}, errcode.NewUnreadableSetting("`private_key`", err)
	}
	return credentials, nil
}
