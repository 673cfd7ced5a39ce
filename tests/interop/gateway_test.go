//go:build interop

package interop

import (
	"bytes"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A gateway is a reverse proxy at a real server's public origin. It records the traffic,
// and changes nothing but the access tokens that the test has invalidated.
type gateway struct {
	*servers.Server
	t *testing.T
	// The server listens with two deployments that share their clients and tokens. The
	// upgraded one also requires servers.WriteScope.
	initialPort, upgradedPort string

	mu          sync.Mutex // guards the fields below
	targetPort  string
	credentials []credentials
	// invalidCount is the number of leading credentials whose access token is invalidated.
	invalidCount int
}

// credentials are the secrets in a token or registration reply.
type credentials struct {
	AccessToken  string `json:"access_token"`
	RefreshToken string `json:"refresh_token"`
	ClientSecret string `json:"client_secret"`
}

func startGateway(t *testing.T) *gateway {
	g := &gateway{t: t, initialPort: reservePort(t), upgradedPort: reservePort(t)}
	g.targetPort = g.initialPort
	g.Server = servers.NewServer(&httputil.ReverseProxy{
		Rewrite:        g.rewriteRequest,
		ModifyResponse: g.recordCredentials,
		Transport:      &http.Transport{DisableKeepAlives: true},
		ErrorLog:       log.New(io.Discard, "", 0), // a failure is recorded as status 502
	})
	t.Cleanup(g.Close)
	t.Cleanup(g.logRequestsOnFailure)
	return g
}

func reservePort(t *testing.T) string {
	_, port, _ := strings.Cut(harness.Must(harness.ReserveAddress())(t), ":")
	return port
}

// getServerArgs returns the command line of a server behind the gateway.
func (g *gateway) getServerArgs(flags ...string) []string {
	return append([]string{g.URL, g.initialPort, g.upgradedPort}, flags...)
}

func (g *gateway) rewriteRequest(r *httputil.ProxyRequest) {
	g.mu.Lock()
	defer g.mu.Unlock()
	r.SetURL(&url.URL{Scheme: "http", Host: "127.0.0.1:" + g.targetPort})
	r.Out.Host = r.In.Host
	for _, issued := range g.credentials[:g.invalidCount] {
		if r.In.Header.Get("Authorization") == "Bearer "+issued.AccessToken {
			r.Out.Header.Set("Authorization", "Bearer invalidated")
		}
	}
}

func (g *gateway) recordCredentials(resp *http.Response) error {
	path := resp.Request.URL.Path
	if !strings.HasSuffix(path, "/token") && !strings.HasSuffix(path, "/register") {
		return nil
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return err
	}
	resp.Body = io.NopCloser(bytes.NewReader(body))
	var issued credentials
	if json.Unmarshal(body, &issued) == nil && issued != (credentials{}) {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.credentials = append(g.credentials, issued)
	}
	return nil
}

// invalidateAccessTokens corrupts every access token issued so far in later requests, so
// that the server answers them with its own 401.
func (g *gateway) invalidateAccessTokens() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.invalidCount = len(g.credentials)
}

// switchToUpgradedDeployment routes later requests to upgradedPort.
func (g *gateway) switchToUpgradedDeployment() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.targetPort = g.upgradedPort
}

// getCredentials returns the credentials issued so far, oldest first.
func (g *gateway) getCredentials() []credentials {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.credentials)
}

// findRequests returns the answered requests whose path ends with pathSuffix and whose
// form field has the given value.
func (g *gateway) findRequests(pathSuffix, field, value string) []servers.Request {
	return slices.DeleteFunc(g.Requests("/"), func(r servers.Request) bool {
		return r.Status == 0 || !strings.HasSuffix(r.Path, pathSuffix) || r.Form.Get(field) != value
	})
}

// assertRefreshCount expects that many refresh requests so far, all of them successful.
func (g *gateway) assertRefreshCount(expected int) {
	g.t.Helper()
	var statuses []int
	for _, request := range g.findRequests("/token", "grant_type", "refresh_token") {
		statuses = append(statuses, request.Status)
	}
	assertEqual(g.t, "the statuses of refresh requests", statuses, slices.Repeat([]int{http.StatusOK}, expected))
}

// waitForRevocation returns the request that revoked refreshToken, which must have succeeded.
func (g *gateway) waitForRevocation(refreshToken string) servers.Request {
	t := g.t
	t.Helper()
	harness.WaitUntil(t, "a revocation request", func() bool { return len(g.findRequests("/revoke", "token", refreshToken)) > 0 })
	revocation := g.findRequests("/revoke", "token", refreshToken)[0]
	assertEqual(t, "the status of the revocation", revocation.Status, http.StatusOK)
	return revocation
}

// assertRefreshTokenRejected expects invalid_grant for a refresh with the token and the
// client authentication of a revocation request.
func (g *gateway) assertRefreshTokenRejected(revocation servers.Request) {
	t := g.t
	t.Helper()
	form := harness.Must(url.ParseQuery(revocation.Body))(t)
	form.Del("token")
	form.Del("token_type_hint")
	form.Set("grant_type", "refresh_token")
	form.Set("refresh_token", revocation.Form.Get("token"))
	tokenURL := g.URL + strings.TrimSuffix(revocation.Path, "/revoke") + "/token"
	req := harness.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, tokenURL, strings.NewReader(form.Encode())))(t)
	req.Header = revocation.Header.Clone()
	resp := harness.Must(g.Client().Do(req))(t)
	defer resp.Body.Close()
	var reply struct{ Error string }
	assertEqual(t, "decoding the token reply", json.NewDecoder(resp.Body).Decode(&reply), nil)
	assertEqual(t, "the error for the revoked refresh token", reply.Error, "invalid_grant")
}

// assertNoCredentials fails the test if output contains a token or client secret.
func (g *gateway) assertNoCredentials(output string) {
	g.t.Helper()
	for _, issued := range g.getCredentials() {
		for _, secret := range []string{issued.AccessToken, issued.RefreshToken, issued.ClientSecret} {
			if secret != "" && strings.Contains(output, secret) {
				g.t.Errorf("the sidecar's output contains the secret %q", secret)
			}
		}
	}
}

// logRequestsOnFailure logs the recorded requests when a test has failed.
func (g *gateway) logRequestsOnFailure() {
	if !g.t.Failed() {
		return
	}
	for _, r := range g.Requests("/") {
		g.t.Logf("%d %s %s %s grant_type=%q scope=%q", r.Status, r.Method, r.Path, r.RPCName(), r.Form.Get("grant_type"), r.Form.Get("scope"))
	}
}
