package registration

import (
	"cmp"
	"context"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/discovery"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// loadConfiguredClient returns the configured client, with the method that was found to work.
func (m *Manager) loadConfiguredClient(ctx context.Context, discovered *discovery.Result) (record.Client, error) {
	client := m.deps.OAuthClient.GetConfiguredClient(discovered)
	if m.cfg.ClientSecret == nil || m.cfg.ClientAuth != "" {
		return client, nil
	}
	var row record.ClientMethod
	err := m.deps.Rows.Get(ctx, record.GetClientMethodKey(discovered.Issuer, client.ID), &row)
	client.Method = cmp.Or(row.Method, client.Method)
	return client, err
}

// SendAsClient calls send with client's credentials, which waits for no limiter, and stores
// what the reply shows about the client. Until the client has worked it tries each
// authentication method, so send must not spend a refresh token. Even with an error, the
// result is client with the method that the issuer accepted.
func (m *Manager) SendAsClient(ctx context.Context, issuer string, client record.Client, send func(context.Context, oauth.Client) error) (record.Client, error) {
	credentials, err := m.deps.OAuthClient.LoadCredentials(client)
	if err != nil {
		return client, errcode.New(errcode.Misconfigured, errcode.StepExchange, "%s", errcode.From(err).Message)
	}
	hasWorked := m.hasClientWorked(ctx, issuer, client)
	requestCtx, cancel := context.WithTimeout(ctx, record.TokenRequestTimeout)
	defer cancel()
	methods := m.deps.OAuthClient.ListMethodsToTry(credentials, client.Source, hasWorked)
	method, err := oauth.SearchMethods(credentials, methods, func(credentials oauth.Client) error { return send(requestCtx, credentials) })
	if err == nil {
		m.deps.Limiters.GetIssuerLimiter(issuer).RecordSuccess()
	}
	if method == "" {
		return client, m.handleRejectedClient(ctx, issuer, client, hasWorked, oauth.AsError(err))
	}
	isNewMethod := method != credentials.Method && !oauth.IsTransient(err)
	if isNewMethod {
		client.Method = method
	}
	if isNewMethod || err == nil && !hasWorked && client.Source == record.ClientRegistered {
		m.storeMethod(ctx, issuer, client, err == nil)
	}
	return client, err
}

// handleRejectedClient returns the error for a request that failed with every method.
func (m *Manager) handleRejectedClient(ctx context.Context, issuer string, client record.Client, hasWorked bool, rejection *oauth.Error) error {
	if rejection.RejectsClient() && client.Source == record.ClientRegistered && !m.isClientNew(ctx, issuer, client) {
		m.RetireClient(ctx, issuer, client)
	}
	if !hasWorked && rejection.Code == "" { // a 401 with no OAuth error
		return errcode.New(errcode.Misconfigured, errcode.StepExchange, "%s; %s", rejection.Detail, errcode.ClientAdvice)
	}
	return rejection
}

// isClientNew reports whether client was just registered and has never worked. Its replacement
// would be rejected too.
func (m *Manager) isClientNew(ctx context.Context, issuer string, client record.Client) bool {
	row, err := m.readRow(ctx, issuer, client.RedirectURI)
	return err != nil || row.Client.ID == client.ID && !row.Verified && !row.IsLegacy() && isWithinRegistrationInterval(row.RegisteredAt)
}

// hasClientWorked is false for a configured client, whose secret and issuer settings can change.
func (m *Manager) hasClientWorked(ctx context.Context, issuer string, client record.Client) bool {
	if client.Source != record.ClientRegistered {
		return false
	}
	row, err := m.readRow(ctx, issuer, client.RedirectURI)
	return err == nil && row.Client.ID == client.ID && row.Verified && !row.Suspect && (row.Client.Method == client.Method || m.cfg.ClientAuth != "")
}

// storeMethod makes later consents start with client.Method. verified means that it has worked.
func (m *Manager) storeMethod(ctx context.Context, issuer string, client record.Client, verified bool) {
	var err error
	if client.Source == record.ClientRegistered {
		err = m.updateRow(ctx, issuer, client, func(row *record.Registration) error {
			if m.cfg.ClientAuth == "" { // the setting must have no effect once it is removed
				row.Client.Method = client.Method
			}
			row.Verified, row.Suspect = verified, false
			return nil
		})
	} else {
		_, err = m.deps.Rows.Update(ctx, record.GetClientMethodKey(issuer, client.ID), func(row *record.ClientMethod) error {
			row.Method = client.Method
			return nil
		})
	}
	if err != nil {
		m.deps.Logger.WarnError("storing the client's authentication method failed", err)
	}
}
