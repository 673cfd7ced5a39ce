//go:build chaos

package chaos

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestSilentHTTP1ConnectionsToVault(t *testing.T) {
	t.Parallel()
	testSilentVaultConnections(t, false)
}

func TestVaultQuotaWithManyUsers(t *testing.T) {
	t.Parallel()
	for _, blockInterval := range []time.Duration{0, 10 * time.Second, 30 * time.Second} {
		t.Run(fmt.Sprint("refreshes, block_interval ", blockInterval), func(t *testing.T) {
			t.Parallel()
			testRefreshesUnderVaultQuota(t, 60, 50, blockInterval)
		})
		t.Run(fmt.Sprint("commands, block_interval ", blockInterval), func(t *testing.T) {
			t.Parallel()
			testCommandsUnderVaultQuota(t, 200, 50, blockInterval)
		})
	}
}

func TestSlowVaultWrites(t *testing.T) {
	t.Parallel()
	for settings, latency := range map[string]time.Duration{"": 2500 * time.Millisecond, "timeout 15s": 11 * time.Second} {
		t.Run(latency.String(), func(t *testing.T) {
			t.Parallel()
			f := harness.NewFleet(t)
			proxy := startVaultProxy(f, settings)
			env := newTestEnvironment(f, "alice")
			proxy.setInterceptor(delayVaultRequests(http.MethodPut, latency))
			startedAt := time.Now()
			env.replica(0).Connect("bob")
			consentDuration := roundedSince(startedAt)
			env.Issuer.InvalidateAccessTokens()
			actual, longest := env.callConcurrently([]string{"bob", "bob", "bob"})
			t.Logf("%v per write, settings %q: a consent takes %v, calls that need a refresh %v in %v", latency, settings, consentDuration, actual, longest)
			assertEqual(t, "calls", actual, outcomeCounts{outcomeOK: 3})
			assertEqual(t, "token requests", len(env.refreshTimes()), 1)
			proxy.clearInterceptor()
			env.assertStoredGrantsWork("alice", "bob")
		})
	}
}

func TestReloadToAnotherVaultOutlastsTheShutdownTimeout(t *testing.T) {
	t.Parallel()
	testReloadToAnotherVault(t, 45*time.Second)
}

func TestSIGTERMWaitsForTheGrantsOfAReplacedStore(t *testing.T) {
	t.Parallel()
	f, users := harness.NewFleet(t), generateUsers("user", 2)
	proxy := startVaultProxy(f, "")
	env := newTestEnvironment(f, users...)
	env.leaveGrantsUnsaved(proxy, users)
	f.Store = "store memory"
	terminating := env.replica(0)
	terminating.Reload()
	<-time.After(35 * time.Second) // longer than the shutdown timeout
	terminating.Terminate()
	terminating.WaitForOutput(t, "servers shutting down")
	<-time.After(2 * time.Second)
	proxy.clearInterceptor()
	harness.Receive(t, terminating.Exited, "the exit")
	env.replicas = env.replicas[1:]
	setVaultBlock(f, f.Vault.Address, "")
	env.assertStoredGrantsWork(users...)
}

func TestDeleteVersionAfterIsDetectedWithoutARenewal(t *testing.T) {
	t.Parallel()
	f := harness.NewFleetOn(t, harness.NewDedicatedVault(t))
	replica := f.Start()
	replica.Connect("alice")
	harness.Must(f.Vault.Root.Logical().Write(harness.Mount+"/config", map[string]any{"delete_version_after": "720h"}))(t)
	changedAt := time.Now()
	harness.WaitUntil(t, "the mount to be rejected", func() bool { return !canReadVault(replica) })
	t.Logf("delete_version_after set under a token that is not renewed: rejected after %v", roundedSince(changedAt))
	assertEqual(t, "the log has the cause", strings.Contains(replica.Output(), "would lose grants"), true)
}

func TestVaultSnapshotIsRestored(t *testing.T) {
	t.Parallel()
	vault := harness.NewRaftVault(t)
	env := newTestEnvironment(harness.NewFleetOn(t, vault.Vault), "unchanged", "rotated", "disconnected", "idle")
	env.SkipRotationChecks = true // the snapshot has a refresh token that is then used
	// Revocation fails, so only the sidecar can invalidate a grant.
	env.Issuer.Intercept("/revoke", servers.ReplyWith(http.StatusServiceUnavailable, ""))
	var snapshot bytes.Buffer
	assertEqual(t, "saving the snapshot", vault.Root.Sys().RaftSnapshot(&snapshot), nil)

	live := env.replica(0)
	live.Disconnect("disconnected")
	live.Disconnect("idle")
	env.Issuer.InvalidateAccessTokens()
	assertEqual(t, "the call that rotates", callWhoami(live, "rotated"), outcomeOK)
	live.Connect("added")
	assertEqual(t, "a call after the consent", callWhoami(live, "added"), outcomeOK)
	assertEqual(t, "restoring the snapshot", vault.Root.Sys().RaftSnapshotRestore(&snapshot, false), nil)

	disconnectedCalls := outcomeCounts{}
	repeatFor(130*time.Second, time.Second, func(int) {
		disconnectedCalls[callWhoami(live, "disconnected")]++
		callWhoami(live, "rotated")
		callWhoami(live, "added")
	})
	actual, newReplica := map[string]string{}, env.Start()
	for _, user := range []string{"unchanged", "rotated", "added", "disconnected", "idle"} {
		actual[user] = callWhoami(newReplica, user)
	}
	lostCount := live.SumMetric("grants_lost_total", `cause="store_behind"`)
	t.Logf("snapshot restored: the disconnected user's calls %v; %v grants counted as lost; on a new replica %v", disconnectedCalls, lostCount, actual)
	assertEqual(t, "the disconnected user's successful calls", disconnectedCalls[outcomeOK], 0)
	assertEqual(t, "calls on a new replica", actual, map[string]string{"unchanged": outcomeOK,
		"rotated": "consent_required", "added": "consent_required", "disconnected": "consent_required", "idle": "consent_required"})
	assertEqual(t, "grants counted as lost", lostCount, 2)
}
