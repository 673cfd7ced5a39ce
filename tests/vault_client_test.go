package tests

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// createAppRole returns the vault block's lines for a new role with settings, and the path of its logins.
func createAppRole(f *harness.Fleet, settings vaultBody) (authLines, loginPath string) {
	mount := "approle-" + f.Prefix
	role, secretID := "auth/"+mount+"/role/agent", servers.SecretPrefix+rand.Text()
	writeVault(f, "sys/auth/"+mount, vaultBody{"type": "approle"})
	writeVault(f, role, settings)
	writeVault(f, role+"/role-id", vaultBody{"role_id": "the-role"})
	writeVault(f, role+"/custom-secret-id", vaultBody{"secret_id": secretID})
	return fmt.Sprintf("auth approle the-role %s\nauth_mount %s", harness.WriteFile(f.T, "secret-id", secretID), mount), "/v1/auth/" + mount + "/login"
}

// callAsNewUser makes a call that must read Vault. Its reason is consent_required if the read succeeds.
func callAsNewUser(s *harness.Sidecar) (reason string) {
	return s.Post(rand.Text(), harness.FormatToolCall("whoami")).Reason()
}

func waitForCallReason(t *testing.T, s *harness.Sidecar, expected string) {
	t.Helper()
	harness.WaitUntil(t, "a call to end with "+expected, func() bool { return callAsNewUser(s) == expected })
}

func TestWrongPolicyOrMountKeepsTheToken(t *testing.T) {
	for _, fault := range []string{"policy", "mount"} {
		t.Run(fault, func(t *testing.T) {
			f := newFleet(t)
			mount := "kv-" + f.Prefix
			policy := f.Vault.CreatePolicy(t, mount, f.Prefix)
			rules := harness.Must(f.Vault.Root.Sys().GetPolicy(policy))(t)
			repair := func() error { return f.Vault.AddMount(mount) }
			if fault == "policy" {
				assertEqual(t, "mounting", f.Vault.AddMount(mount), nil)
				assertEqual(t, "writing the policy", f.Vault.Root.Sys().PutPolicy(policy, "# empty"), nil)
				repair = func() error { return f.Vault.Root.Sys().PutPolicy(policy, rules) }
			}
			authLines, loginPath := createAppRole(f, vaultBody{"token_policies": policy})
			frontProxy := startVaultProxy(f, "mount %s\n%s", mount, authLines)
			s := f.Start()
			harness.WaitUntil(t, "three checks of the mount", func() bool {
				assertEqual(t, "a call", callAsNewUser(s), "store_unavailable")
				return len(frontProxy.Requests("/v1/"+mount+"/config")) >= 3
			})
			assertEqual(t, "the repair", repair(), nil)
			waitForCallReason(t, s, "consent_required")
			assertEqual(t, "logins", len(frontProxy.Requests(loginPath)), 1)
		})
	}
}

func TestDeniedTokenFileIsReadAgain(t *testing.T) {
	f := newFleet(t)
	file := harness.WriteFile(t, "token", f.Vault.CreateToken(t, harness.Mount, "other"))
	startVaultProxy(f, "auth token_file %s", file)
	s := f.Start()
	assertEqual(t, "a call with the token of another prefix", callAsNewUser(s), "store_unavailable")
	overwriteFile(t, file, f.Vault.CreateToken(t, harness.Mount, f.Prefix))
	waitForCallReason(t, s, "consent_required")
}

func TestRejectedReloadKeepsTheVaultLogin(t *testing.T) {
	f := newFleet(t)
	otherVault := servers.NewServer(http.NotFoundHandler())
	defer otherVault.Close()
	occupied := harness.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer occupied.Close()
	s := f.Start()
	s.Connect("alice")
	original := string(harness.Must(os.ReadFile(s.ConfigPath()))(t))
	unbindableSite := fmt.Sprintf("http://:%d {\nbind 127.0.0.1\nmcp_health\n}\n", occupied.Addr().(*net.TCPAddr).Port)
	edits := []*strings.Replacer{
		strings.NewReplacer("prefix ", "auth token_file "+harness.WriteFile(t, "token", "invalid")+"\nprefix "),
		strings.NewReplacer(f.Vault.Address, otherVault.URL),
	}

	// Caddy starts its apps in random order, and stops at the first that fails.
	for index := range 16 {
		overwriteFile(t, s.ConfigPath(), edits[index%2].Replace(original)+unbindableSite)
		s.Signal(syscall.SIGUSR1)
		assertEqual(t, "waiting for the rejection", s.WaitForOutputCount("failed to reload config", index+1), nil)
	}
	s.Connect("bob")
	assertEqual(t, "logins", strings.Count(s.Output(), "logged in to Vault"), 1)
	assertEqual(t, "requests to the rejected address", len(otherVault.Requests("/")), 0)
}

func TestVaultCertificatesAreReadAgain(t *testing.T) {
	f := newFleet(t)
	var server, expectedClient atomic.Pointer[testCertificate]
	server.Store(new(newTestCertificate(t, "vault", time.Hour)))
	client := newTestCertificate(t, "first", time.Hour)
	expectedClient.Store(&client)
	gateway := startTLSGateway(t, f.Vault.Address, &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{server.Load().Certificate}, ClientAuth: tls.RequireAnyClientCert, SessionTicketsDisabled: true,
			VerifyConnection: func(state tls.ConnectionState) error {
				if !state.PeerCertificates[0].Equal(expectedClient.Load().Leaf) {
					return fmt.Errorf("unexpected client %s", state.PeerCertificates[0].Subject)
				}
				return nil
			}}, nil
	}})
	caFile := server.Load().certificateFile
	f.Store = fmt.Sprintf("vault %s {\nprefix %s\nca_file %s\n}", gateway.URL, f.Prefix, caFile)
	f.Env = append(f.Env, "VAULT_CLIENT_CERT="+client.certificateFile, "VAULT_CLIENT_KEY="+client.keyFile)
	s := f.Start()
	s.Connect("alice")

	server.Store(new(newTestCertificate(t, "vault with another CA", time.Hour)))
	gateway.CloseClientConnections()
	waitForCallReason(t, s, "store_unavailable")
	overwriteFile(t, caFile, server.Load().certificatePEM)
	waitForCallReason(t, s, "consent_required")

	expectedClient.Store(new(newTestCertificate(t, "second", time.Hour)))
	gateway.CloseClientConnections()
	waitForCallReason(t, s, "store_unavailable")
	overwriteFile(t, client.certificateFile, expectedClient.Load().certificatePEM)
	overwriteFile(t, client.keyFile, expectedClient.Load().keyPEM)
	waitForCallReason(t, s, "consent_required")

	overwriteFile(t, caFile, "truncated")
	harness.WaitUntil(t, "a warning about the file", func() bool {
		assertEqual(t, "a call with the last valid roots", callAsNewUser(s), "consent_required")
		return strings.Contains(s.Output(), "holds no PEM certificate")
	})
}

func TestSkipVerifyDoesNotOverrideCAFile(t *testing.T) {
	f := newFleet(t)
	gateway := startTLSGateway(t, f.Vault.Address, nil)
	f.Env = append(f.Env, "VAULT_SKIP_VERIFY=true")
	f.Store = fmt.Sprintf("vault %s {\nprefix %s\nca_file %s\n}", gateway.URL, f.Prefix, newTestCertificate(t, "other", time.Hour).certificateFile)
	s := f.Start()
	assertEqual(t, "a call with ca_file", callAsNewUser(s), "store_unavailable")
	s.WaitForOutput(t, "unknown authority")

	f.Store = fmt.Sprintf("vault %s {\nprefix %s\n}", gateway.URL, f.Prefix)
	s = f.Start()
	assertEqual(t, "a call without ca_file", callAsNewUser(s), "consent_required")
	s.WaitForOutput(t, "certificate is not verified")
}

func TestDeleteVersionAfterIsDetectedAtARenewal(t *testing.T) {
	f := newFleet(t)
	mount := "kv-" + f.Prefix
	assertEqual(t, "mounting", f.Vault.AddMount(mount), nil)
	authLines, _ := createAppRole(f, vaultBody{"token_policies": f.Vault.CreatePolicy(t, mount, f.Prefix), "token_ttl": 6})
	startVaultProxy(f, "mount %s\n%s", mount, authLines)
	s := f.Start()
	s.Connect("alice")

	writeVault(f, mount+"/config", vaultBody{"delete_version_after": "720h"})
	s.WaitForOutput(t, "would lose grants")
	assertEqual(t, "a call", callAsNewUser(s), "store_unavailable")
	writeVault(f, mount+"/config", vaultBody{"delete_version_after": "0s"})
	waitForCallReason(t, s, "consent_required")
}

func TestOnlyOneRedirectIsFollowed(t *testing.T) {
	f := newFleet(t)
	frontProxy := startVaultProxy(f, "")
	redirect := func(origin string) servers.Interceptor {
		return func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
			w.Header().Set("Location", origin+r.URL.RequestURI())
			w.WriteHeader(http.StatusTemporaryRedirect)
		}
	}
	// This write limits the row to one version.
	metadataPath := "/v1/" + harness.Mount + "/metadata/" + f.Prefix + "/key"
	frontProxy.Intercept(metadataPath, redirect(frontProxy.URL))
	s := f.Start()
	assertEqual(t, "a call after two redirects", callAsNewUser(s), "store_unavailable")
	s.WaitForOutput(t, "a redirect that is not followed")
	assertEqual(t, "rows", f.Vault.ListKeys(t, harness.Mount, f.Prefix), nil)

	frontProxy.Intercept(metadataPath, redirect(f.Vault.Address))
	waitForCallReason(t, s, "consent_required")
	assertEqual(t, "max_versions", harness.Must(f.Vault.Root.KVv2(harness.Mount).GetMetadata(t.Context(), f.Prefix+"/key"))(t).MaxVersions, 1)
}

func TestRateLimitedRenewalCausesNoLogin(t *testing.T) {
	f := newFleet(t)
	authLines, loginPath := createAppRole(f, vaultBody{"token_policies": f.Vault.CreatePolicy(t, harness.Mount, f.Prefix), "token_ttl": 12})
	frontProxy := startVaultProxy(f, "%s", authLines)
	frontProxy.Intercept(renewPath, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		frontProxy.Intercept(renewPath, nil)
		w.WriteHeader(http.StatusTooManyRequests)
	})
	f.Start()
	harness.WaitUntil(t, "a renewal", func() bool { return countSuccesses(frontProxy, renewPath) > 0 })
	assertEqual(t, "logins", len(frontProxy.Requests(loginPath)), 1)
}

func TestRateLimitedLoginWaitsForRetryAfter(t *testing.T) {
	f := newFleet(t)
	authLines, loginPath := createAppRole(f, vaultBody{"token_policies": f.Vault.CreatePolicy(t, harness.Mount, f.Prefix)})
	frontProxy := startVaultProxy(f, "%s", authLines)
	var retryAt atomic.Pointer[time.Time]
	frontProxy.Intercept(loginPath, func(w http.ResponseWriter, r *http.Request, vault http.Handler) {
		retryAt.CompareAndSwap(nil, new(time.Now().Add(3*time.Second)))
		if time.Now().Before(*retryAt.Load()) {
			servers.ReplyWith(http.StatusTooManyRequests, "", "Retry-After", "3")(w, r, vault)
			return
		}
		vault.ServeHTTP(w, r)
	})
	waitForCallReason(t, f.Start(), "consent_required")
	assertEqual(t, "logins", len(frontProxy.Requests(loginPath)), 2)
}

func TestVaultTimeoutAppliesToLoginsCallsAndCommands(t *testing.T) {
	f := newFleet(t)
	frontProxy := startVaultProxy(f, "timeout 30s")
	delayBy := func(delay time.Duration) servers.Interceptor {
		return func(w http.ResponseWriter, r *http.Request, vault http.Handler) {
			<-time.After(delay)
			vault.ServeHTTP(w, r)
		}
	}
	// Each delay exceeds the default timeout of its request.
	frontProxy.Intercept("/v1/auth/token/lookup-self", delayBy(10500*time.Millisecond))
	frontProxy.Intercept("/v1/"+harness.Mount+"/config", delayBy(5500*time.Millisecond))
	s := f.Start()
	check := harness.Must(harness.StartProcess(s.Command("check", "notes")))(t)
	defer check.Kill()
	assertEqual(t, "a call", callAsNewUser(s), "consent_required")
	check.WaitForOutput(t, "Vault: logged in")
}

func TestVaultOnAUnixSocket(t *testing.T) {
	f := newFleet(t)
	frontProxy := startVaultProxy(f, "")
	socket := f.NewSidecar().Home + "/vault.sock"
	listener := harness.Must(net.Listen("unix", socket))(t)
	go func() { _ = frontProxy.Config.Serve(listener) }() // it ends when the listener closes
	t.Cleanup(func() { listener.Close() })
	f.Store = fmt.Sprintf("vault unix://%s {\nprefix %s\n}", socket, f.Prefix)
	assertConsentAndRefresh(f, f.Start())
}

func TestJWTLoginWithTheRoleFromSetup(t *testing.T) {
	f, cluster := newFleet(t), newProvider(t)
	mount := "jwt-" + f.Prefix
	writeVault(f, "sys/auth/"+mount, vaultBody{"type": "jwt"})
	writeVault(f, "auth/"+mount+"/config", vaultBody{"jwks_url": cluster.URL + "/keys", "bound_issuer": cluster.URL})
	flags := fmt.Sprintf("--prefix %s --service-account agents/agent --auth jwt --auth-mount %s", f.Prefix, mount)
	assertContains(t, "the report", harness.Must(runVaultSetup(t, f.Vault, flags))(t), "role auth/"+mount+"/role/"+f.Prefix+": created")
	harness.Must(runAsVaultAdmin(t, f.Vault, "sh", "-c", harness.Must(runVaultSetup(t, f.Vault, flags+" --print"))(t)))(t)

	signJWT := func(account, audience string) string {
		return cluster.SignJWT("system:serviceaccount:agents:"+account, servers.Document{"aud": []string{audience}})
	}
	file := harness.WriteFile(t, "token", signJWT("other", "mcp-sidecar"))
	frontProxy := startVaultProxy(f, "auth jwt %s %s\nauth_mount %s", f.Prefix, file, mount)
	s := f.Start()
	assertContains(t, "the report for the Caddyfile", harness.Must(runVaultSetup(t, f.Vault, "--service-account agents/agent --config "+s.ConfigPath()))(t),
		"role auth/"+mount+"/role/"+f.Prefix+": unchanged")
	s.WaitForOutput(t, "logging in to Vault by jwt")

	overwriteFile(t, file, signJWT("agent", "vault"))
	harness.WaitUntil(t, "the audience to be rejected", func() bool {
		assertEqual(t, "a call", callAsNewUser(s), "store_unavailable")
		return strings.Contains(s.Output(), "invalid audience")
	})

	validJWT := signJWT("agent", "mcp-sidecar")
	overwriteFile(t, file, validJWT)
	waitForCallReason(t, s, "consent_required")
	revokeCurrentToken(f, frontProxy)
	assertConsentAndRefresh(f, s)
	assertNotContains(t, "the log", s.Output(), strings.Split(validJWT, ".")...)
}

func TestRedirectToASignInPageGetsNoVaultToken(t *testing.T) {
	for _, status := range []int{http.StatusFound, http.StatusTemporaryRedirect} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			f := newFleet(t)
			signIn := servers.NewServer(http.NotFoundHandler())
			t.Cleanup(signIn.Close)
			startVaultProxy(f, "").Intercept("/v1/"+harness.Mount+"/data/"+f.Prefix+"/key", servers.ReplyWith(status, "", "Location", signIn.URL+"/sign-in"))
			assertEqual(t, "a call", callAsNewUser(f.Start()), "store_unavailable")
			assertEqual(t, "requests to the sign-in page", len(signIn.Requests("/")), 0)
		})
	}
}
