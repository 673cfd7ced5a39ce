package chaos

import (
	"crypto/rand"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A vaultProxy forwards requests to a real Vault, or gives them to its interceptor.
type vaultProxy struct {
	*httptest.Server
	interceptor atomic.Pointer[servers.Interceptor]
}

// newVaultProxy returns a proxy that is not started.
func newVaultProxy(f *harness.Fleet) *vaultProxy {
	vault := httputil.NewSingleHostReverseProxy(harness.Must(url.Parse(f.Vault.Address))(f.T))
	vault.ErrorLog = log.New(io.Discard, "", 0)
	p := new(vaultProxy)
	p.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept := p.interceptor.Load(); intercept != nil {
			(*intercept)(w, r, vault)
			return
		}
		vault.ServeHTTP(w, r)
	}))
	p.Config.ErrorLog = vault.ErrorLog
	f.T.Cleanup(p.Close)
	return p
}

// startVaultProxy points the fleet at a new proxy, with settings in its vault block.
func startVaultProxy(f *harness.Fleet, settings string) *vaultProxy {
	p := newVaultProxy(f)
	p.Start()
	setVaultBlock(f, p.URL, settings)
	return p
}

func setVaultBlock(f *harness.Fleet, address, settings string) {
	f.Store = fmt.Sprintf("vault %s {\nprefix %s\n%s\n}", address, f.Prefix, settings)
}

func (p *vaultProxy) setInterceptor(intercept servers.Interceptor) { p.interceptor.Store(&intercept) }

func (p *vaultProxy) clearInterceptor() { p.interceptor.Store(nil) }

// canReadVault makes a call that no cache can answer.
func canReadVault(replica *harness.Sidecar) bool {
	return callWhoami(replica, rand.Text()) == "consent_required"
}

func (env *testEnvironment) waitForSaves() {
	env.T.Helper()
	harness.WaitUntil(env.T, "every grant to be saved", func() bool { return env.sumMetric("unsaved_grants") == 0 })
}

// assertStoredGrantsWork makes a new replica use the refresh token that Vault has for each user.
func (env *testEnvironment) assertStoredGrantsWork(users ...string) {
	env.T.Helper()
	env.Issuer.InvalidateAccessTokens()
	replica := env.Start()
	for _, user := range users {
		assertEqual(env.T, user+"'s call on a new replica", callWhoami(replica, user), outcomeOK)
	}
	assertEqual(env.T, "grants lost", env.sumMetric("grants_lost_total"), 0)
}

// A silencingListener can make its open connections discard all data, in both directions.
type silencingListener struct {
	net.Listener
	generation atomic.Int64 // connections of an earlier one are silent
}

func (l *silencingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	generation := l.generation.Load()
	return silencedConn{conn, func() bool { return l.generation.Load() != generation }}, nil
}

type silencedConn struct {
	net.Conn
	isSilent func() bool
}

func (c silencedConn) Read(buffer []byte) (int, error) {
	for {
		n, err := c.Conn.Read(buffer)
		if !c.isSilent() {
			return n, err
		}
		if err != nil {
			return 0, err
		}
	}
}

func (c silencedConn) Write(data []byte) (int, error) {
	if c.isSilent() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

// testSilentVaultConnections silences every open connection between a rotation and its save.
func testSilentVaultConnections(t *testing.T, enableHTTP2 bool) {
	f := harness.NewFleet(t)
	proxy := newVaultProxy(f)
	listener := &silencingListener{Listener: proxy.Listener}
	proxy.Listener, proxy.EnableHTTP2 = listener, enableHTTP2
	proxy.StartTLS()
	caFile := harness.WriteFile(t, "ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: proxy.Certificate().Raw})))
	setVaultBlock(f, proxy.URL, "ca_file "+caFile)
	env := newTestEnvironment(f, "alice")
	// Overlapping requests leave each replica with several idle HTTP/1.1 connections.
	proxy.setInterceptor(delayVaultRequests(http.MethodGet, 300*time.Millisecond))
	env.callConcurrently(generateUsers("unconnected", 24))
	proxy.clearInterceptor()

	finish := env.holdRotation(env.replica(0), "alice")
	listener.generation.Add(1)
	silencedAt := time.Now()
	var recovery time.Duration
	var reader sync.WaitGroup
	reader.Go(func() {
		for !canReadVault(env.replica(1)) && time.Since(silencedAt) < time.Minute {
			<-time.After(100 * time.Millisecond)
		}
		recovery = roundedSince(silencedAt)
	})
	assertEqual(t, "the call", finish(), outcomeOK)
	env.waitForSaves()
	saveDelay := roundedSince(silencedAt)
	reader.Wait()
	t.Logf("silent connections, HTTP/2 = %t: reads work after %v, the grant is saved after %v", enableHTTP2, recovery, saveDelay)
	assertAtMost(t, "recovery", recovery, 10*time.Second)
	if enableHTTP2 {
		assertAtMost(t, "the save", saveDelay, 10*time.Second)
	}
	env.assertStoredGrantsWork("alice")
}

func delayVaultRequests(method string, delay time.Duration) servers.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, vault http.Handler) {
		if r.Method == method {
			<-time.After(delay)
		}
		vault.ServeHTTP(w, r)
	}
}

func TestSilentHTTP2ConnectionToVault(t *testing.T) {
	t.Parallel()
	testSilentVaultConnections(t, true)
}

// setVaultQuota limits the requests per second to the mount. Vault counts them by address, so all
// replicas share the quota.
func setVaultQuota(f *harness.Fleet, rate int, blockInterval time.Duration) (remove func()) {
	const path = "sys/quotas/rate-limit/sidecar"
	harness.Must(f.Vault.Root.Logical().Write(path, map[string]any{"path": harness.Mount + "/", "rate": rate, "block_interval": blockInterval.String()}))(f.T)
	return func() { harness.Must(f.Vault.Root.Logical().Delete(path))(f.T) }
}

// testRefreshesUnderVaultQuota refreshes every user's token, while as many other users cause reads.
func testRefreshesUnderVaultQuota(t *testing.T, userCount, rate int, blockInterval time.Duration) {
	users := generateUsers("user", userCount)
	env := newTestEnvironment(harness.NewFleetOn(t, harness.NewDedicatedVault(t)), users...)
	removeQuota := setVaultQuota(env.Fleet, rate, blockInterval)
	env.Issuer.InvalidateAccessTokens()
	startedAt, failedCount := time.Now(), 0
	for round := 0; ; round++ {
		var readers sync.WaitGroup
		readers.Go(func() { env.callConcurrently(generateUsers(fmt.Sprint("unconnected", round, "-"), userCount)) })
		actual, _ := env.callConcurrently(users)
		readers.Wait()
		assertEqual(t, "calls that ask for consent", actual["consent_required"], 0)
		failedCount += userCount - actual[outcomeOK]
		if actual[outcomeOK] == userCount {
			break
		}
		if time.Since(startedAt) > 5*time.Minute {
			t.Fatalf("the calls after 5 minutes = %v, expected all to succeed", actual)
		}
		<-time.After(time.Second)
	}
	env.waitForSaves()
	t.Logf("quota of %d/s, block_interval %v: %d users served and saved after %v; %d calls failed meanwhile, %d token requests",
		rate, blockInterval, userCount, roundedSince(startedAt), failedCount, len(env.refreshTimes()))
	assertEqual(t, "token requests", len(env.refreshTimes()), userCount)
	if blockInterval == 0 {
		assertEqual(t, "failed calls", failedCount, 0)
	}
	removeQuota()
	env.assertStoredGrantsWork(users...)
}

func TestRefreshesUnderAVaultQuota(t *testing.T) {
	t.Parallel()
	testRefreshesUnderVaultQuota(t, 12, 20, 0)
}

func testCommandsUnderVaultQuota(t *testing.T, grantCount, rate int, blockInterval time.Duration) {
	f := harness.NewFleetOn(t, harness.NewDedicatedVault(t))
	var lines strings.Builder
	for _, user := range generateUsers("imported", grantCount) {
		fmt.Fprintf(&lines, `{"user":%q,"upstream":"notes","refresh_token":%q,"client_id":"old"}`+"\n", user, servers.SecretPrefix+user)
	}
	sidecar := f.NewSidecar()
	runCommand := func(args ...string) (stdout string, elapsed time.Duration) {
		var stderr strings.Builder
		cmd := sidecar.Command(args...)
		cmd.Stderr = &stderr
		startedAt := time.Now()
		output, err := cmd.Output()
		if err != nil {
			t.Fatalf("sidecar %v: %v\n%s%s", args, err, output, &stderr)
		}
		return string(output), roundedSince(startedAt)
	}
	removeQuota := setVaultQuota(f, rate, blockInterval)
	defer removeQuota()
	_, importDuration := runCommand("grants", "import", harness.WriteFile(t, "tokens.jsonl", lines.String()))
	listing, listDuration := runCommand("grants", "list")
	t.Logf("quota of %d/s, block_interval %v: %d grants imported in %v, listed in %v", rate, blockInterval, grantCount, importDuration, listDuration)
	assertEqual(t, "grants listed", strings.Count(listing, "imported"), grantCount)
}

func TestCommandsUnderAVaultQuota(t *testing.T) {
	t.Parallel()
	testCommandsUnderVaultQuota(t, 20, 30, 0)
}

func TestVaultStandbyAnswers412(t *testing.T) {
	t.Parallel()
	f := harness.NewFleet(t)
	var mu sync.Mutex // guards attemptCounts and rejectionCount
	attemptCounts, rejectionCount := map[string]int{}, 0
	startVaultProxy(f, "").setInterceptor(func(w http.ResponseWriter, r *http.Request, vault http.Handler) {
		mu.Lock()
		attemptCounts[r.Method+r.URL.Path]++
		isRejected := attemptCounts[r.Method+r.URL.Path] <= 2
		if isRejected {
			rejectionCount++
		}
		mu.Unlock()
		if isRejected {
			servers.WriteJSON(w, http.StatusPreconditionFailed, servers.Document{"errors": []string{"required index state not present"}})
			return
		}
		vault.ServeHTTP(w, r)
	})
	env := newTestEnvironment(f, "alice")
	env.Issuer.InvalidateAccessTokens()
	env.assertOnAllReplicas("alice", outcomeOK)
	env.replica(0).Disconnect("alice")
	mu.Lock()
	defer mu.Unlock()
	t.Logf("412 for the first two requests of each method and path: %d rejected; a consent, a refresh and a disconnect succeeded = %t", rejectionCount, !t.Failed())
}

// leaveGrantsUnsaved makes the first replica rotate each user's token, and proxy fail before any is saved.
func (env *testEnvironment) leaveGrantsUnsaved(proxy *vaultProxy, users []string) {
	var arrivals, calls sync.WaitGroup
	arrivals.Add(len(users))
	env.interceptRefreshes(func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		arrivals.Done()
		arrivals.Wait()
		proxy.setInterceptor(servers.ReplyWith(http.StatusServiceUnavailable, ""))
		issuer.ServeHTTP(w, r)
	})
	env.Issuer.InvalidateAccessTokens()
	for _, user := range users {
		calls.Go(func() { assertEqual(env.T, user+"'s call", callWhoami(env.replica(0), user), outcomeOK) })
	}
	calls.Wait()
	env.interceptRefreshes(nil)
	assertEqual(env.T, "unsaved_grants", env.sumMetric("unsaved_grants"), len(users))
}

func TestReloadToAnotherAddressOfTheSameVault(t *testing.T) {
	t.Parallel()
	f, users := harness.NewFleet(t), generateUsers("user", 5)
	proxy := startVaultProxy(f, "")
	env := newTestEnvironment(f, users...)
	env.leaveGrantsUnsaved(proxy, users)

	setVaultBlock(f, proxy.URL+"/mistyped", "")
	env.replica(0).Reload()
	assertEqual(t, "unsaved_grants at an address that does not work", env.sumMetric("unsaved_grants"), len(users))
	setVaultBlock(f, f.Vault.Address, "")
	reloadedAt := time.Now()
	env.replica(0).Reload()
	env.waitForSaves()
	t.Logf("reload to another address of the same Vault: %d grants saved after %v", len(users), roundedSince(reloadedAt))
	assertEqual(t, "a call on the reloaded replica", callWhoami(env.replica(0), users[0]), outcomeOK)
	env.assertStoredGrantsWork(users...)
}

// testReloadToAnotherVault keeps the first Vault unreachable for outage after the reload.
func testReloadToAnotherVault(t *testing.T, outage time.Duration) {
	f, users, otherVault := harness.NewFleet(t), generateUsers("user", 5), harness.NewDedicatedVault(t)
	proxy := startVaultProxy(f, "")
	env := newTestEnvironment(f, users...)
	env.leaveGrantsUnsaved(proxy, users)

	setVaultBlock(f, otherVault.Address, "auth token_file "+harness.WriteFile(t, "token", otherVault.CreateToken(t, harness.Mount, f.Prefix)))
	reloaded := env.replica(0)
	reloaded.Reload()
	reloaded.WaitForOutput(t, "the configured store is not the previous one")
	repeatFor(outage, time.Second, func(index int) {
		assertEqual(t, "a call on the reloaded replica", callWhoami(reloaded, users[index%len(users)]), "consent_required")
		assertEqual(t, "unsaved_grants", env.sumMetric("unsaved_grants"), len(users))
	})
	proxy.clearInterceptor()
	recoveredAt := time.Now()
	env.waitForSaves()
	t.Logf("reload to another Vault, the first down for %v more: %d grants saved in the first %v after its recovery", outage, len(users), roundedSince(recoveredAt))
	otherRows := otherVault.DumpRows(t, harness.Mount, f.Prefix)
	assertEqual(t, "the other Vault has a token or a user", slices.ContainsFunc(append(users, "_token\":\""), func(text string) bool { return strings.Contains(otherRows, text) }), false)
	setVaultBlock(f, f.Vault.Address, "")
	env.assertStoredGrantsWork(users...)
}

func TestReloadToAnotherVault(t *testing.T) {
	t.Parallel()
	testReloadToAnotherVault(t, time.Second)
}
