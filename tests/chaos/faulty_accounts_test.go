//go:build chaos

package chaos

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// faultyCallInterval separates the calls of an account that always fails. Each of them reads Vault,
// which the parallel tests share.
const faultyCallInterval = 3 * time.Second

func TestSixteenAccountsGet500(t *testing.T) {
	runOnOneAndThreeReplicas(t, func(t *testing.T, replicaCount int) {
		assertFaultIsolation(t, replicaCount, 16, servers.ReplyWith(http.StatusInternalServerError, ""))
	})
}

func TestSixtyAccountsHang(t *testing.T) {
	runOnOneAndThreeReplicas(t, func(t *testing.T, replicaCount int) {
		assertFaultIsolation(t, replicaCount, 60, hangUntilDisconnect)
	})
}

// assertFaultIsolation routes the refreshes of faultyCount accounts to fault, and asserts that under 2%
// of 20 healthy users' calls fail. Their tokens live 20 s, so they depend on the issuer throughout.
func assertFaultIsolation(t *testing.T, replicaCount, faultyCount int, fault servers.Interceptor) {
	const duration = 150 * time.Second // longer than the timeout of a token request
	healthy, faulty := generateUsers("healthy", 20), generateUsers("faulty", faultyCount)
	env := newEnvironmentWithExpiredTokens(t, slices.Concat(healthy, faulty)...)
	env.keepReplicas(replicaCount)
	env.Issuer.SetOptions(servers.IssuerOptions{TokenTTL: 20 * time.Second})
	env.interceptRefreshesOf(faulty, fault)

	// The faulty accounts start first, so that they fill the pool or open the circuit breaker.
	stopFaultyTraffic := env.startTraffic(faulty, faultyCallInterval)
	harness.WaitUntil(t, "16 faulty refreshes", func() bool { return len(env.refreshTimes(faulty...)) >= 16 })
	healthyTraffic := env.runTraffic(healthy, duration)
	env.replica(0).Connect("new-user")
	faultyTraffic := stopFaultyTraffic()
	t.Logf("%d faulty accounts, %d token requests for them: %d of %d healthy calls failed, longest %v",
		faultyCount, len(env.refreshTimes(faulty...)), healthyTraffic.failureCount, healthyTraffic.callCount, healthyTraffic.longestCall)
	if healthyTraffic.failureCount*100 >= healthyTraffic.callCount*2 {
		t.Errorf("healthy users' calls = %v, expected under 2%% to fail", healthyTraffic.outcomes)
	}
	assertEqual(t, "faulty accounts' calls", faultyTraffic.outcomes, outcomeCounts{"issuer_unavailable": faultyTraffic.callCount})

	// Otherwise the replicas' shutdown waits for the hung requests.
	env.interceptRefreshes(servers.ReplyWith(http.StatusServiceUnavailable, "", "Retry-After", "60"))
	env.Issuer.CloseClientConnections()
}

func TestSixtyRejectedAccountsDelayNobodyOnceTried(t *testing.T) {
	runOnOneAndThreeReplicas(t, func(t *testing.T, replicaCount int) {
		healthy, rejected := generateUsers("healthy", 10), generateUsers("rejected", 60)
		env := newTestEnvironment(harness.NewFleet(t), slices.Concat(healthy, rejected)...)
		env.keepReplicas(replicaCount)
		env.Notes.SetOptions(servers.MCPOptions{Stateless: true, RejectedAccounts: rejected})
		startedAt, stopRejectedTraffic := time.Now(), env.startTraffic(rejected, faultyCallInterval)
		// A replica tries 25 a minute, so one wait for all 60 would exceed harness.WaitTimeout.
		for triedCount := 20; triedCount <= len(rejected); triedCount += 20 {
			harness.WaitUntil(t, "more rejected accounts to be tried", func() bool { return env.countRefreshedAccounts(rejected) >= triedCount })
		}
		allTriedAfter := roundedSince(startedAt)

		var callCount int
		var longestCall time.Duration
		// At this interval, a healthy grant stays within its own rate limit.
		repeatFor(200*time.Second, 40*time.Second, func(int) {
			env.Issuer.InvalidateAccessTokens()
			actual, elapsed := env.callConcurrently(healthy)
			assertEqual(t, "healthy users' calls", actual, outcomeCounts{outcomeOK: len(healthy)})
			callCount += len(healthy)
			longestCall = max(longestCall, elapsed)
		})
		rejectedTraffic := stopRejectedTraffic()
		t.Logf("60 rejected accounts, all tried after %v: then %d healthy calls that need a refresh, longest %v", allTriedAfter, callCount, longestCall)
		assertAtMost(t, "the longest healthy call", longestCall, 3*time.Second)
		assertEqual(t, "rejected accounts' calls", rejectedTraffic.outcomes, outcomeCounts{"token_rejected": rejectedTraffic.callCount})
	})
}

// countRefreshedAccounts counts the accounts that have had at least one refresh.
func (env *testEnvironment) countRefreshedAccounts(accounts []string) (count int) {
	for _, account := range accounts {
		count += min(len(env.refreshTimes(account)), 1)
	}
	return count
}
