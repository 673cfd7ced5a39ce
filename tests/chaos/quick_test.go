package chaos

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
	"github.com/mcpsidecar/mcp-sidecar/vaultstore"
)

func TestConcurrentCallsShareOneRefreshPerUser(t *testing.T) {
	users := generateUsers("user", 20)
	env := newTestEnvironment(harness.NewFleet(t), users...)
	env.Issuer.InvalidateAccessTokens()
	actual, longest := env.callConcurrently(slices.Repeat(users, 15))
	t.Logf("300 calls for 20 users: %v, %d token requests, longest call %v", actual, len(env.refreshTimes()), longest)
	assertEqual(t, "calls", actual, outcomeCounts{outcomeOK: 300})
	assertEqual(t, "token requests", len(env.refreshTimes()), 20)
}

func TestVaultFailsBeforeARefresh(t *testing.T) {
	t.Parallel()
	vault := harness.NewRaftVault(t)
	f := harness.NewFleetOn(t, vault.Vault)
	policy := vault.CreatePolicy(t, harness.Mount, f.Prefix)
	token := harness.Must(vault.Root.Auth().Token().Create(&api.TokenCreateRequest{Policies: []string{policy}}))(t)
	f.Env = []string{"VAULT_TOKEN=" + token.Auth.ClientToken}
	setPolicy := func(rules string) func() {
		return func() { assertEqual(t, "writing the policy", vault.Root.Sys().PutPolicy(policy, rules), nil) }
	}
	env := newTestEnvironment(f)

	for i, outage := range []struct {
		name       string
		begin, end func()
	}{
		{"down", vault.Stop, vault.Restart},
		{"sealed", vault.Seal, vault.Unseal},
		{"rejecting writes", setPolicy(`path "` + harness.Mount + `/*" { capabilities = ["read", "list"] }`),
			setPolicy(vaultstore.Config{Mount: harness.Mount, Prefix: f.Prefix}.Policy())},
	} {
		cached, rejected := fmt.Sprint("cached", i), fmt.Sprint("rejected", i)
		env.replica(0).Connect(rejected)
		env.Issuer.InvalidateAccessTokens()
		env.replica(0).Connect(cached)
		env.assertOnAllReplicas(cached, outcomeOK)

		outage.begin()
		env.assertOnAllReplicas(cached, outcomeOK)
		env.assertOnAllReplicas(rejected, "store_unavailable")
		sent := len(env.refreshTimes()) - i
		outage.end()
		recoveryTime := time.Now()
		for _, replica := range env.replicas {
			harness.WaitUntil(t, "a call to succeed", func() bool { return callWhoami(replica, rejected) == outcomeOK })
		}
		t.Logf("Vault %s: %d refreshes sent, all replicas recovered %v after Vault", outage.name, sent, roundedSince(recoveryTime))
		assertEqual(t, "refreshes sent", sent, 0)
		assertAtMost(t, "recovery", roundedSince(recoveryTime), 5*time.Second)
	}
}

// openEventStream opens a session for user, with its event stream.
func (env *testEnvironment) openEventStream(sidecar *harness.Sidecar, user string) *harness.Agent {
	env.Notes.SetOptions(servers.MCPOptions{})
	agent := sidecar.NewAgent(user)
	harness.WaitUntil(env.T, "the stream to open", func() bool {
		return slices.ContainsFunc(env.Notes.Requests(servers.MCPPath), func(r servers.Request) bool {
			return r.Method == http.MethodGet && r.Status == http.StatusOK
		})
	})
	return agent
}

// terminateDuringRefresh returns how long the first replica took to exit.
func (env *testEnvironment) terminateDuringRefresh(user string) time.Duration {
	terminating := env.replica(0)
	env.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	finish := env.holdRotation(terminating, user)
	startTime := time.Now()
	terminating.Terminate()
	terminating.WaitForOutput(env.T, "servers shutting down")
	assertEqual(env.T, "the call", finish(), outcomeOK)
	harness.Receive(env.T, terminating.Exited, "the exit")
	elapsed := roundedSince(startTime)
	assertEqual(env.T, "the exit status", terminating.Cmd.ProcessState.ExitCode(), 0)

	env.replicas = env.replicas[1:]
	env.assertOnAllReplicas(user, outcomeOK)
	assertEqual(env.T, "token requests", len(env.refreshTimes()), 1)
	return elapsed
}

func TestSIGTERMDuringARefresh(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t), "alice")
	env.openEventStream(env.replica(0), "alice")
	elapsed := env.terminateDuringRefresh("alice")
	t.Logf("SIGTERM with an event stream open: token saved, exit after %v", elapsed)
	assertAtMost(t, "the exit", elapsed, 20*time.Second)
}

func TestReloadDuringARefresh(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t), "alice")
	reloading := env.replica(0)
	env.openEventStream(reloading, "alice")
	env.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	finish := env.holdRotation(reloading, "alice")
	env.Upstreams += "upstream other " + env.NewMCP(env.Issuer).Endpoint()
	reloading.Reload()
	assertEqual(t, "the call", finish(), outcomeOK)
	env.assertOnAllReplicas("alice", outcomeOK)
	t.Logf("reload with an event stream open: %d token request, %d unsaved", len(env.refreshTimes()), env.sumMetric("unsaved_grants"))
	assertEqual(t, "token requests", len(env.refreshTimes()), 1)
}

func TestDisconnectOrNewConsentWinsARace(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t))
	// Revocation fails, so only the sidecar can invalidate the old grant.
	env.Issuer.Intercept("/revoke", servers.ReplyWith(http.StatusServiceUnavailable, ""))
	for i, user := range generateUsers("disconnecting", 3) {
		env.replica(0).Connect(user)
		finish := env.holdRotation(env.replica(0), user)
		env.replica(i).Disconnect(user)
		assertEqual(t, "the racing call", finish(), "consent_required")
		env.assertOnAllReplicas(user, "consent_required")
	}
	for _, user := range generateUsers("reconnecting", 3) {
		env.replica(0).Connect(user)
		finish := env.holdRotation(env.replica(0), user)
		env.replica(0).Connect(user) // the ingress routes each callback to another replica
		before := len(env.Notes.Requests(servers.MCPPath))
		assertEqual(t, "the racing call", finish(), outcomeOK)
		env.assertOnAllReplicas(user, outcomeOK)
		for _, r := range env.Notes.Requests(servers.MCPPath)[before:] {
			assertEqual(t, "a call has the losing refresh's token", r.Header.Get("Authorization") == "Bearer "+env.heldToken, false)
		}
	}
	t.Logf("3 disconnects and 3 new consents, each between a rotation and its save: all won = %t", !t.Failed())
}

func TestRetryAfterIsObeyedByEveryReplica(t *testing.T) {
	t.Parallel()
	const retryAfter = 2 * time.Second
	env := newTestEnvironment(harness.NewFleet(t), "alice")
	env.interceptRefreshes(servers.ReplyWith(http.StatusTooManyRequests, "", "Retry-After", "2"))
	env.Issuer.InvalidateAccessTokens()
	harness.WaitUntil(t, "three requests", func() bool {
		env.assertOnAllReplicas("alice", "issuer_unavailable")
		return len(env.refreshTimes()) >= 3
	})
	sent := env.refreshTimes()
	shortest := min(sent[1].Sub(sent[0]), sent[2].Sub(sent[1]))
	t.Logf("429 with Retry-After %v, three replicas calling: shortest gap %v", retryAfter, shortest.Round(time.Millisecond))
	assertAtMost(t, "the Retry-After delay", retryAfter, shortest)
	env.interceptRefreshes(nil)
	harness.WaitUntil(t, "a call to succeed", func() bool { return callWhoami(env.replica(0), "alice") == outcomeOK })
}

func TestRetryAfterAppliesToItsGrantOnly(t *testing.T) {
	const roundCount, callsPerUser = 3, 17
	healthy := generateUsers("healthy", 20)
	env := newTestEnvironment(harness.NewFleet(t), append(healthy, "throttled")...)
	env.interceptRefreshesOf([]string{"throttled"}, servers.ReplyWith(http.StatusTooManyRequests, "", "Retry-After", "3600"))
	for round := range roundCount {
		env.Issuer.InvalidateAccessTokens()
		env.assertOnAllReplicas("throttled", "issuer_unavailable")
		newUsers := generateUsers(fmt.Sprintf("new%d-", round), len(env.replicas))
		env.connectUsers(newUsers)
		callers := slices.Concat(slices.Repeat(healthy, callsPerUser), newUsers)
		actual, _ := env.callConcurrently(callers)
		assertEqual(t, "healthy users' calls", actual, outcomeCounts{outcomeOK: len(callers)})
	}
	t.Logf("one account gets 429 with Retry-After 3600: %d calls of 20 healthy users, %d refreshes for them and %d consents; all succeeded = %t",
		roundCount*callsPerUser*len(healthy), len(env.refreshTimes(healthy...)), roundCount*len(env.replicas), !t.Failed())
	assertEqual(t, "the throttled account's token requests", len(env.refreshTimes("throttled")), 1)
}
