package registration

import (
	"context"
	"crypto/rand"
	"net/url"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/discovery"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/oauthclient"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// An issuer that has deleted a client reports that on its own authorization page, and never
// redirects the browser back. Only its token endpoint can reveal it to us.

const (
	// minProbeInterval is the least time between two probes of an upstream's client by a replica.
	minProbeInterval = 10 * time.Second
	probeTimeout     = 5 * time.Second
)

// VerifyClient retires the registered client if the issuer rejects it, so that the next
// SelectClient registers another. It probes if isSuspect, if the row is marked suspect, or if
// release 0.1.0 registered the client for Basic and it has not worked since. A probe that
// fails for any other reason changes nothing.
func (m *Manager) VerifyClient(ctx context.Context, discovered *discovery.Result, isSuspect bool) {
	if source, _ := m.SelectSource(discovered); source != record.ClientRegistered {
		return
	}
	row, err := m.readRow(ctx, discovered.Issuer, m.cfg.RedirectURI)
	if err != nil || !row.IsUsable(time.Now()) {
		return
	}
	if isSuspect || row.Suspect || row.IsLegacy() && !row.Verified && row.Client.Method == oauth.MethodBasic {
		_, _ = m.probeTask.Do(ctx, m.deps.Group, errcode.StepRegistration, func(ctx context.Context) (struct{}, time.Duration, error) {
			isRejected := m.probeClient(ctx, discovered, row)
			if isRejected {
				m.RetireClient(ctx, discovered.Issuer, row.GetClient())
			}
			return struct{}{}, minProbeInterval, nil
		})
	}
}

// probeClient sends token requests that cannot succeed, and reports whether their error is about the client.
func (m *Manager) probeClient(ctx context.Context, discovered *discovery.Result, row *record.Registration) (isRejected bool) {
	credentials, err := m.deps.OAuthClient.LoadCredentials(row.GetClient())
	issuerBackoff, _ := m.deps.Limiters.GetIssuerLimiter(discovered.Issuer).GetBackoff(false)
	if err != nil || issuerBackoff > 0 {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	// A legacy client is replaced rather than adapted: with client_id beside Basic, revocation can fail.
	methods := m.deps.OAuthClient.ListMethodsToTry(credentials, record.ClientRegistered, row.Verified || row.IsLegacy())
	// findRejection returns nil unless the issuer rejects the client with every method.
	findRejection := func(grantType string, params url.Values) *oauth.Error {
		method, err := oauth.SearchMethods(credentials, methods, func(credentials oauth.Client) error {
			request := oauth.TokenRequest{Endpoint: discovered.Metadata.TokenEndpoint, Client: credentials, GrantType: grantType, Resource: discovered.Resource, Params: params}
			_, err := m.deps.OAuthClient.RequestToken(ctx, request, "", record.TriggerClientCheck)
			return err
		})
		if method != "" || !oauth.AsError(err).RejectsClient() {
			return nil
		}
		return oauth.AsError(err)
	}
	if discovered.Metadata.SupportsRefresh() {
		rejection := findRejection(oauthclient.GrantTypeRefreshToken, url.Values{"refresh_token": {rand.Text()}})
		// unauthorized_client can be about the refresh grant alone, and every client may redeem a code.
		if rejection == nil || rejection.Code != "unauthorized_client" {
			return rejection != nil
		}
	}
	params := url.Values{"code": {rand.Text()}, "redirect_uri": {row.RedirectURI}, "code_verifier": {string(oauth.NewVerifier())}}
	return findRejection(oauthclient.GrantTypeAuthorizationCode, params) != nil
}

// IsClientReplaced reports whether a new consent would get another registered client than client.
func (m *Manager) IsClientReplaced(ctx context.Context, issuer string, client record.Client) bool {
	row, err := m.readRow(ctx, issuer, client.RedirectURI)
	return err == nil && (row.Retired || row.Client.ID != client.ID)
}
