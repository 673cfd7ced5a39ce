//go:build chaos

package chaos

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestGrantsRecoverFromAWrongRejection(t *testing.T) {
	t.Parallel()
	for code, status := range map[string]int{"invalid_grant": http.StatusBadRequest, "invalid_client": http.StatusUnauthorized} {
		t.Run(code, func(t *testing.T) {
			t.Parallel()
			users := generateUsers("user", 50)
			env := newEnvironmentWithExpiredTokens(t, users...)
			// The fault lasts one second, or until every user has been rejected if that takes longer.
			minFaultEnd := time.After(time.Second)
			env.interceptRefreshes(servers.ReplyWith(status, fmt.Sprintf(`{"error":%q}`, code), "Content-Type", "application/json"))
			actual, _ := env.callConcurrently(users)
			assertEqual(t, "calls during the fault", actual, outcomeCounts{"consent_required": len(users)})
			<-minFaultEnd
			env.interceptRefreshes(nil)

			traffic := env.runTraffic(users, 70*time.Second)
			t.Logf("a wrong %s for 50 users: last failed call %v after the fault; %d token requests, %d registrations",
				code, traffic.lastFailureAfter, len(env.refreshTimes()), len(env.Issuer.Requests("/register")))
			assertAtMost(t, "the time to the last failed call", traffic.lastFailureAfter, time.Minute)
			env.assertNoGrantLost(users)
			env.replica(0).Connect("new-user")
			env.assertOnAllReplicas("new-user", outcomeOK)
		})
	}
}

func TestStagingIssuerIsRolledBack(t *testing.T) {
	t.Parallel()
	for name, callCount := range map[string]int{"one call": 1, "one call on each replica": 3} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			users := generateUsers("user", 10)
			env := newTestEnvironment(harness.NewFleet(t), users...)
			env.Notes.SetOptions(servers.MCPOptions{Stateless: true, Issuer: env.NewIssuer()})
			actual, _ := env.callConcurrently(users[:callCount])
			assertEqual(t, "calls during the fault", actual, outcomeCounts{"consent_required": callCount})
			env.Notes.SetOptions(servers.MCPOptions{Stateless: true, Issuer: env.Issuer})

			// The traffic outlasts two reloads of the discovery row, which could spread the staging issuer.
			traffic := env.runTraffic(env.repeatForEachReplica(users), 70*time.Second)
			t.Logf("a staging issuer for %s: calls %v, the last failure %v after the rollback", name, traffic.outcomes, traffic.lastFailureAfter)
			assertAtMost(t, "the time to the last failed call", traffic.lastFailureAfter, 30*time.Second)
			env.assertNoGrantLost(users[callCount:]) // the others' fresh tokens were rejected, so a 401 may find them in cool-down
		})
	}
}
