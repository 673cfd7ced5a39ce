package chaos

import (
	"net/http"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func (env *testEnvironment) moveEndpoints() {
	env.Issuer.SetOptions(servers.IssuerOptions{EndpointsMoved: true})
}

// assertRequestCounts asserts the number of requests for path, before and after its move.
func (env *testEnvironment) assertRequestCounts(path string, expectedAtOldURL, expectedAtNewURL int) {
	env.T.Helper()
	assertEqual(env.T, "requests to the old "+path, len(env.Issuer.Requests(path)), expectedAtOldURL)
	assertEqual(env.T, "requests to the new "+path, len(env.Issuer.Requests(servers.MovedPathPrefix+path)), expectedAtNewURL)
}

func TestTokenEndpointMoves(t *testing.T) {
	t.Parallel()
	users := generateUsers("user", 20)
	env := newEnvironmentWithExpiredTokens(t, users...)
	env.moveEndpoints()
	movedAt, callers, failureCount := time.Now(), env.repeatForEachReplica(users), 0
	harness.WaitUntil(t, "every call to succeed", func() bool {
		actual, _ := env.callConcurrently(callers)
		assertEqual(t, "calls that ask for consent", actual["consent_required"], 0)
		failureCount += len(callers) - actual[outcomeOK]
		return actual[outcomeOK] == len(callers)
	})
	elapsed := roundedSince(movedAt)
	t.Logf("the token endpoint moves: 20 users served on every replica after %v; %d failed calls, %d requests to the old URL", elapsed, failureCount, len(env.refreshTimes()))
	assertAtMost(t, "recovery", elapsed, 30*time.Second)
	env.assertNoGrantLost(users)
}

func TestEndpointsMoveBeforeARegistration(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t))
	env.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		env.moveEndpoints()
		issuer.ServeHTTP(w, r)
	})
	env.replica(0).Connect("alice")
	env.assertOnAllReplicas("alice", outcomeOK)
	env.assertRequestCounts("/register", 1, 1)
}

func TestEndpointsMoveBeforeACodeExchange(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t))
	env.Issuer.Intercept("/authorize", func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		env.moveEndpoints()
		issuer.ServeHTTP(w, r)
	})
	env.replica(0).Connect("alice")
	env.assertOnAllReplicas("alice", outcomeOK)
	assertEqual(t, "authorization requests", len(env.Issuer.Requests("/authorize")), 2)
	env.assertRequestCounts("/token", 1, 1)
}
