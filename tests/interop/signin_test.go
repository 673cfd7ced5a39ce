//go:build interop

package interop

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"net/url"
	"os/exec"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// The secret contains characters that clients and issuers escape inconsistently.
const signInSecret = servers.SecretPrefix + "a+b/c:d%20"

// configureOIDCSignIn has the sidecar itself sign browsers in, with additional settings.
func configureOIDCSignIn(t *testing.T, f *harness.Fleet, settings string) provider {
	p := startProvider(t, providerClient{ID: "sidecar", Secret: signInSecret, RedirectURIs: []string{f.PublicURL + "/callback/_signin"}})
	f.BrowserUser = fmt.Sprintf("browser_user oidc %s {\nclient_id sidecar\nclient_secret %s\n%s\n}", p.url, signInSecret, settings)
	return p
}

// assertLinkPage has a browser that signs in as account open user's link, and expects a
// page. The fleet's ingress routes each step to another replica.
func assertLinkPage(f *harness.Fleet, s *harness.Sidecar, user, account string, status int, expectedText string) {
	f.T.Helper()
	page := f.Open(servers.NewBrowser(account), s.GetConnection(user, "notes").ConnectURL)
	if page.Status != status || !strings.Contains(page.Body, expectedText) {
		f.T.Fatalf("%s with the link of %s got %d, expected %d and %q:\n%s", account, user, page.Status, status, expectedText, page.Body)
	}
}

func assertConnects(f *harness.Fleet, s *harness.Sidecar, user, account string) {
	f.T.Helper()
	assertLinkPage(f, s, user, account, http.StatusOK, "is connected")
	s.NewAgent(user).AssertAccount(account)
}

func assertSignInRejected(f *harness.Fleet, s *harness.Sidecar, user, account, expectedText string) {
	f.T.Helper()
	assertLinkPage(f, s, user, account, http.StatusForbidden, expectedText)
	s.NewAgent(user).AssertError("whoami", "consent_required")
}

func TestBrowserUserOIDC(t *testing.T) {
	f := newFleet(t)
	p := configureOIDCSignIn(t, f, "")
	p.configureUpstream(f, "/bearer") // replicaA provider in both roles, as in many companies
	replicaA, replicaB := f.Start(), f.Start()

	assertConnects(f, replicaA, "alice", "alice")
	assertSignInRejected(f, replicaB, "bob", "mallory", "mallory")
	assertConnects(f, replicaB, "bob", "bob")
	p.assertNoSecretsLogged(replicaA, replicaB)
}

// oidc-provider follows OpenID Connect Core section 5.4: the email is at the UserInfo
// endpoint, and not in the ID token.
func TestBrowserUserOIDCByEmail(t *testing.T) {
	f := newFleet(t)
	p := configureOIDCSignIn(t, f, "claim email")
	replicaA, replicaB := f.Start(), f.Start()

	assertConnects(f, replicaA, "alice@example.com", "alice")
	assertSignInRejected(f, replicaB, "unverified@example.com", "unverified", "not verified")
	assertSignInRejected(f, replicaB, "swapped@example.com", "swapped", "not signed in")
	p.assertNoSecretsLogged(replicaA, replicaB)
}

func TestBrowserUserOIDCWithARequirement(t *testing.T) {
	f := newFleet(t)
	configureOIDCSignIn(t, f, "require email alice@example.com")
	s := f.Start()

	assertConnects(f, s, "alice", "alice")
	assertSignInRejected(f, s, "bob", "bob", "require")
}

func TestBrowserUserAppWithOAuth2Proxy(t *testing.T) {
	f := newFleet(t)
	address := harness.Must(harness.ReserveAddress())(t)
	proxy := "http://" + address + "/oauth2"
	p := startProvider(t, providerClient{ID: "proxy", Secret: signInSecret, RedirectURIs: []string{proxy + "/callback"}})
	cmd := exec.Command(harness.RequireTool(t, "oauth2-proxy"),
		"--http-address="+address, "--https-address=", "--upstream=static://200",
		"--provider=oidc", "--oidc-issuer-url="+p.url, "--code-challenge-method=S256",
		"--client-id=proxy", "--client-secret="+signInSecret, "--redirect-url="+proxy+"/callback",
		"--cookie-secret="+rand.Text()[:24], "--cookie-secure=false", "--email-domain=*",
		"--set-xauthrequest", "--whitelist-domain="+harness.Must(url.Parse(f.Origin))(t).Host)
	cmd.Env = []string{}
	startServer(t, cmd, "OAuthProxy configured")
	harness.WaitUntil(t, "oauth2-proxy to serve", func() bool {
		page, err := servers.NewBrowser("").Open(t.Context(), proxy+"/auth")
		return err == nil && page.Status == http.StatusUnauthorized
	})
	f.BrowserUser = fmt.Sprintf("browser_user app %s/auth {\nheader X-Auth-Request-Email\nsign_in_url %[1]s/start?rd={return_url}\n}", proxy)
	replicaA, replicaB := f.Start(), f.Start()

	assertConnects(f, replicaA, "alice@example.com", "alice")
	assertSignInRejected(f, replicaB, "bob@example.com", "mallory", "mallory@example.com")
	assertConnects(f, replicaB, "bob@example.com", "bob")
	p.assertEventCounts(map[string]int{"authorization_code": 3})
}
