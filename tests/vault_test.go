package tests

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

type vaultBody = map[string]any

func writeVault(f *harness.Fleet, path string, body vaultBody) vaultBody {
	f.T.Helper()
	secret := harness.Must(f.Vault.Root.Logical().Write(path, body))(f.T)
	switch {
	case secret == nil:
		return nil
	case secret.Auth != nil:
		return vaultBody{"token": secret.Auth.ClientToken}
	}
	return secret.Data
}

// startVaultProxy puts a recording proxy in front of Vault, and points the fleet at it with these settings.
func startVaultProxy(f *harness.Fleet, settings string, args ...any) *servers.Server {
	frontProxy := servers.NewServer(httputil.NewSingleHostReverseProxy(harness.Must(url.Parse(f.Vault.Address))(f.T)))
	f.T.Cleanup(frontProxy.Close)
	f.Store = fmt.Sprintf("vault %s {\nprefix %s\n%s\n}", frontProxy.URL, f.Prefix, fmt.Sprintf(settings, args...))
	return frontProxy
}

func countSuccesses(frontProxy *servers.Server, path string) int {
	return len(slices.DeleteFunc(frontProxy.Requests(path), func(r servers.Request) bool { return r.Status != http.StatusOK }))
}

func revokeCurrentToken(f *harness.Fleet, frontProxy *servers.Server) {
	f.T.Helper()
	writeVault(f, "auth/token/revoke", vaultBody{"token": last(frontProxy.Requests("/v1/" + harness.Mount)).Header.Get("X-Vault-Token")})
}

const renewPath = "/v1/auth/token/renew-self"

func TestAppRoleRenewsAndLogsInAgain(t *testing.T) {
	f := newFleet(t)
	mount := "approle-" + f.Prefix
	role := "auth/" + mount + "/role/agent"
	writeVault(f, "sys/auth/"+mount, vaultBody{"type": "approle"})
	writeVault(f, role, vaultBody{"token_policies": f.Vault.CreatePolicy(t, harness.Mount, f.Prefix), "token_ttl": 4, "token_max_ttl": 8})
	writeVault(f, role+"/role-id", vaultBody{"role_id": "the-role"})
	secretID := func() string {
		return writeVault(f, role+"/custom-secret-id", vaultBody{"secret_id": servers.SecretPrefix + rand.Text()})["secret_id"].(string)
	}
	first := secretID()
	file := harness.WriteFile(t, "secret-id", first+"\n")
	frontProxy := startVaultProxy(f, "auth approle the-role %s\nauth_mount %s", file, mount)
	s := f.Start()
	s.Connect("alice")

	// Without any call, the sidecar renews its token, and logs in again before the token expires.
	logins := "/v1/auth/" + mount + "/login"
	harness.WaitUntil(t, "a renewal and a second login", func() bool {
		return countSuccesses(frontProxy, renewPath) > 0 && countSuccesses(frontProxy, logins) > 1
	})

	overwriteFile(t, file, secretID())
	writeVault(f, role+"/secret-id/destroy", vaultBody{"secret_id": first})
	s.Connect("bob")
	revokeCurrentToken(f, frontProxy)
	s.Connect("carol")
	s.NewAgent("carol").AssertAccount("carol")
}

func TestKubernetesLoginReadsTheRotatedJWT(t *testing.T) {
	f, signer := newFleet(t), newProvider(t)
	var mu sync.Mutex
	var current string
	issue := func() string {
		mu.Lock()
		defer mu.Unlock()
		current = signer.SignJWT("system:serviceaccount:agents:agent", servers.Document{"aud": []string{servers.AgentAudience}, "kubernetes.io": servers.Document{
			"namespace": "agents", "serviceaccount": servers.Document{"name": "agent", "uid": "1"}}})
		return current
	}
	// This stub serves the TokenReview API for Vault's Kubernetes auth method.
	cluster := servers.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review struct{ Spec struct{ Token string } }
		_ = json.NewDecoder(r.Body).Decode(&review) // on failure, the token does not match
		mu.Lock()
		defer mu.Unlock()
		servers.WriteJSON(w, http.StatusOK, servers.Document{"status": servers.Document{"authenticated": review.Spec.Token == current,
			"audiences": []string{servers.AgentAudience}, "user": servers.Document{"username": "system:serviceaccount:agents:agent", "uid": "1"}}})
	}))
	defer cluster.Close()
	mount := "kubernetes-" + f.Prefix
	writeVault(f, "sys/auth/"+mount, vaultBody{"type": "kubernetes"})
	writeVault(f, "auth/"+mount+"/config", vaultBody{"kubernetes_host": cluster.URL, "disable_local_ca_jwt": true})
	writeVault(f, "auth/"+mount+"/role/agent", vaultBody{"bound_service_account_names": "agent", "bound_service_account_namespaces": "agents",
		"audience": servers.AgentAudience, "token_policies": f.Vault.CreatePolicy(t, harness.Mount, f.Prefix), "token_ttl": 4})
	file := harness.WriteFile(t, "token", issue())
	frontProxy := startVaultProxy(f, "auth kubernetes agent %s\nauth_mount %s", file, mount)
	s := f.Start()
	s.Connect("alice")
	harness.WaitUntil(t, "a renewal", func() bool { return countSuccesses(frontProxy, renewPath) > 0 })

	overwriteFile(t, file, issue())
	revokeCurrentToken(f, frontProxy)
	s.Connect("bob")
	s.NewAgent("bob").AssertAccount("bob")
	assertNotContains(t, "the log", s.Output(), "eyJ")
}

func TestTokensAreRenewedAndAFileIsReadAgain(t *testing.T) {
	for _, source := range []string{"VAULT_TOKEN", "token_file"} {
		t.Run(source, func(t *testing.T) {
			f := newFleet(t)
			newToken := func() string {
				return writeVault(f, "auth/token/create", vaultBody{"policies": []string{f.Vault.CreatePolicy(t, harness.Mount, f.Prefix)}, "ttl": "8s"})["token"].(string)
			}
			harness.BuildBinary(t) // before the tokens' TTL starts
			file, auth := harness.WriteFile(t, "token", "\ufeff"+newToken()+"\r\n"), ""
			f.Env = []string{"VAULT_TOKEN=" + newToken()}
			if source == "token_file" {
				auth = "auth token_file " + file
			}
			frontProxy := startVaultProxy(f, "%s", auth)
			s := f.Start()
			harness.WaitUntil(t, "renewals past the initial TTL", func() bool { return countSuccesses(frontProxy, renewPath) >= 2 })
			s.Connect("alice")

			overwriteFile(t, file, newToken())
			revokeCurrentToken(f, frontProxy)
			if source == "token_file" {
				s.Connect("bob")
				return
			}
			assertEqual(t, "a cold user", s.Post("bob", harness.FormatToolCall("whoami")).Reason(), "store_unavailable")
			s.NewAgent("alice").AssertAccount("alice")
			s.WaitForOutput(t, "logging in to Vault by VAULT_TOKEN")

			// A reload can fix the login.
			frontProxy = startVaultProxy(f, "auth token_file %s", file)
			s.Reload()
			s.Connect("bob")
			assertEqual(t, "the file's token is in use", countSuccesses(frontProxy, "/v1/"+harness.Mount) > 0, true)
		})
	}
}

func TestUnsuitableMountsAreRejected(t *testing.T) {
	for name, c := range map[string]struct {
		prepare      func(f *harness.Fleet, mount string)
		expectedText string
	}{
		"missing": {func(*harness.Fleet, string) {}, "no KV v2 mount"},
		"KV v1":   {func(f *harness.Fleet, mount string) { writeVault(f, "sys/mounts/"+mount, vaultBody{"type": "kv"}) }, "no KV v2 mount"},
		"delete_version_after": {func(f *harness.Fleet, mount string) {
			assertEqual(t, "mounting", f.Vault.AddMount(mount), nil)
			writeVault(f, mount+"/config", vaultBody{"delete_version_after": "720h"})
		}, "would lose grants"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			mount := "kv-" + f.Prefix
			c.prepare(f, mount)
			f.Env = []string{"VAULT_TOKEN=" + f.Vault.CreateToken(t, mount, f.Prefix)}
			startVaultProxy(f, "mount %s", mount)
			s := f.Start()
			assertEqual(t, "a call", s.Post("alice", harness.FormatToolCall("whoami")).Reason(), "store_unavailable")
			s.WaitForOutput(t, c.expectedText)
			assertEqual(t, "calls forwarded", len(f.Notes.Requests("/")), 0)
		})
	}
}

func TestMountThatKeepsHistoryKeepsNoOldToken(t *testing.T) {
	f := newFleet(t)
	mount := "kv-" + f.Prefix
	assertEqual(t, "mounting", f.Vault.AddMount(mount), nil)
	writeVault(f, mount+"/config", vaultBody{"max_versions": 20, "cas_required": true})
	f.Env = []string{"VAULT_TOKEN=" + f.Vault.CreateToken(t, mount, f.Prefix)}
	startVaultProxy(f, "mount %s", mount)
	assertConsentAndRefresh(f, f.Start())

	stored := f.Vault.DumpRows(t, mount, f.Prefix+"/grants")
	assertEqual(t, "readable versions", strings.Count(stored, "\n"), 1)
	assertNotContains(t, "Vault", stored, f.Issuer.ReplacedTokens()...)
}

func TestRemovedMountIsNotTreatedAsAMissingGrant(t *testing.T) {
	f := newFleet(t)
	mount := "kv-" + f.Prefix
	assertEqual(t, "mounting", f.Vault.AddMount(mount), nil)
	f.Env = []string{"VAULT_TOKEN=" + f.Vault.CreateToken(t, mount, f.Prefix)}
	startVaultProxy(f, "mount %s", mount)
	s := f.Start()
	s.Connect("alice")
	assertEqual(t, "unmounting", f.Vault.Root.Sys().Unmount(mount), nil)
	assertEqual(t, "a cold user", s.Post("bob", harness.FormatToolCall("whoami")).Reason(), "store_unavailable")
	assertEqual(t, "status", summarizeReply(s.Do(http.MethodGet, s.URL("/_sidecar/connections"), "", userHeader("bob")...)), "503 store_unavailable")
}

// The community edition has no namespaces, so the header is checked at a proxy.
func TestVaultNamespaceAndCAFile(t *testing.T) {
	f := newFleet(t)
	forward := httputil.NewSingleHostReverseProxy(harness.Must(url.Parse(f.Vault.Address))(t))
	frontProxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Vault-Namespace") != "team/a" {
			http.Error(w, "wrong namespace, from "+r.Header.Get("X-Vault-Token"), http.StatusBadGateway)
			return
		}
		r.Header.Del("X-Vault-Namespace")
		forward.ServeHTTP(w, r)
	}))
	startTLS(t, frontProxy)
	ca := writeCAFile(t, frontProxy)
	for _, c := range []struct{ settings, expectedText string }{{"namespace team/a", "certificate"}, {"ca_file " + ca, "not Vault's"}} {
		f.Store = fmt.Sprintf("vault %s {\nprefix %s\n%s\n}", frontProxy.URL, f.Prefix, c.settings)
		s := f.Start()
		s.WaitForOutput(t, c.expectedText)
		s.Stop()
	}
	f.Store = fmt.Sprintf("vault %s/ {\nprefix %s\nnamespace team/a\nca_file %s\n}", frontProxy.URL, f.Prefix, ca)
	assertConsentAndRefresh(f, f.Start())
}

func TestGatewayResponseIsNotTreatedAsAMissingGrant(t *testing.T) {
	f := newFleet(t)
	f.Start().Connect("alice")
	frontProxy := startVaultProxy(f, "")
	s := f.Start()
	for _, status := range []int{http.StatusNotFound, http.StatusOK} {
		frontProxy.Intercept("/v1/"+harness.Mount+"/data/"+f.Vault.ListKeys(t, harness.Mount, f.Prefix+"/grants")[0], servers.ReplyWith(status, `{"message":"no route"}`))
		assertEqual(t, "alice's call", s.Post("alice", formatRequest("ping")).Reason(), "store_unavailable")
	}
}
