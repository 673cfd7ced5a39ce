//go:build chaos

package chaos

import (
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// delayRequest returns an interceptor that passes a request on after delay, even if its client has disconnected.
func delayRequest(delay time.Duration) servers.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		<-time.After(delay)
		issuer.ServeHTTP(w, r)
	}
}

// delayResponse returns an interceptor that passes a request on at once, and responds after delay.
func delayResponse(delay time.Duration) servers.Interceptor {
	return servers.EditJSON(func(servers.Document) { <-time.After(delay) })
}

// assertOneRefreshPerUser calls for each user on every replica until all are served. It asserts that
// this takes one token request for each user, and that no grant is lost.
func (env *testEnvironment) assertOneRefreshPerUser(users []string) {
	t, callers := env.T, env.repeatForEachReplica(users)
	var longestCall time.Duration
	startedAt := time.Now()
	harness.WaitUntil(t, "every call to succeed", func() bool {
		actual, elapsed := env.callConcurrently(callers)
		longestCall = max(longestCall, elapsed)
		assertEqual(t, "calls that neither succeed nor time out", len(callers)-actual[outcomeOK]-actual["issuer_unavailable"], 0)
		return actual[outcomeOK] == len(callers)
	})
	t.Logf("%d users served after %v, longest call %v; %d token requests, %d reused tokens",
		len(users), roundedSince(startedAt), longestCall, len(env.refreshTimes()), env.Issuer.ReuseCount())
	assertEqual(t, "token requests", len(env.refreshTimes()), len(users))
	assertEqual(t, "takeovers", env.sumMetric("lease_takeovers_total"), 0)
	assertAtMost(t, "the longest call", longestCall, 25*time.Second)
	env.assertNoGrantLost(users)
}

func TestSlowRefreshIsSentOnce(t *testing.T) {
	t.Parallel()
	for _, latency := range []time.Duration{12 * time.Second, 20 * time.Second, time.Minute} {
		t.Run(latency.String(), func(t *testing.T) {
			t.Parallel()
			users := generateUsers("user", 16)
			env := newEnvironmentWithExpiredTokens(t, users...)
			env.interceptRefreshes(delayResponse(latency))
			env.assertOneRefreshPerUser(users)
		})
	}
}

func TestIssuerWithOneWorker(t *testing.T) {
	runOnOneAndThreeReplicas(t, func(t *testing.T, replicaCount int) {
		users := generateUsers("user", 40)
		env := newEnvironmentWithExpiredTokens(t, users...)
		env.keepReplicas(replicaCount)
		var worker sync.Mutex // held while the issuer processes a request
		env.interceptRefreshes(func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
			worker.Lock()
			defer worker.Unlock()
			delayRequest(800*time.Millisecond)(w, r, issuer)
		})
		env.assertOneRefreshPerUser(users)
	})
}

func TestConsentWaitsForASlowIssuer(t *testing.T) {
	t.Parallel()
	for name, path := range map[string]string{"registration": "/register", "code exchange": "/token"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env := newTestEnvironment(harness.NewFleet(t))
			env.Issuer.Intercept(path, delayResponse(15*time.Second))
			startedAt := time.Now()
			env.replica(0).Connect("alice")
			t.Logf("a %s that takes 15 s: connected after %v", name, roundedSince(startedAt))
			env.assertOnAllReplicas("alice", outcomeOK)
			assertEqual(t, "registrations", len(env.Issuer.Requests("/register")), 1)
			assertEqual(t, "code exchanges", len(env.Issuer.TokenRequests("authorization_code")), 1)
		})
	}
}

func TestShortLivedTokenFromASlowIssuerIsUsed(t *testing.T) {
	t.Parallel()
	env := newEnvironmentWithExpiredTokens(t, "alice")
	env.Issuer.SetOptions(servers.IssuerOptions{TokenTTL: 8 * time.Second})
	env.interceptRefreshes(delayRequest(9 * time.Second))
	startedAt := time.Now()
	env.assertOnAllReplicas("alice", outcomeOK)
	env.assertOnAllReplicas("alice", outcomeOK)
	t.Logf("a token that lives 8 s and takes 9 s: two calls on each replica in %v, %d token request", roundedSince(startedAt), len(env.refreshTimes()))
	assertEqual(t, "token requests", len(env.refreshTimes()), 1)
}
