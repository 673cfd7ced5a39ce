package grantbroker_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

func matchAllUsers(string) bool { return true }

// countPeakInWindow returns the largest number of times, which are sorted, within any one window.
func countPeakInWindow(times []time.Time, window time.Duration) (peakCount int) {
	first := 0
	for last, at := range times {
		for at.Sub(times[first]) >= window {
			first++
		}
		peakCount = max(peakCount, last-first+1)
	}
	return peakCount
}

func TestUnrecognizedRejectionBacksOffThenOffersConsentAndKeepsTheGrant(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{reply: newErrorReply("invalid_request")}))
		var reasons []grantbroker.Reason
		for i, end := 0, time.Now().Add(10*time.Minute); time.Now().Before(end); i++ {
			reasons = append(reasons, []*replica{a, b}[i%2].sendCall("alice").reason)
			synctest.Sleep(time.Second)
		}
		assertEqual(t, "sequence of reasons", slices.Compact(reasons), []grantbroker.Reason{grantbroker.IssuerUnavailable, grantbroker.ConsentRequired})
		assertBetween(t, "requests in 10 minutes", env.countRefreshes(), 14, 20)
		assertBetween(t, "suppressed", a.sumMetric("refreshes_suppressed_total", "backoff"), 200, 300)

		env.setFaultSelector(selectNoFault)
		synctest.Sleep(time.Minute)
		b.assertCall("alice", noError)
	})
}

func TestRetryAfterIsObeyed(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, b := env.startReplica(), env.startReplica()
			a.mustConnect("alice", "bob")
			synctest.Sleep(time.Hour)
			env.setFaultSelector(selectFaultOnce(matchOperation(opRefresh), fault{reply: newRetryAfterReply(status, 120)}))
			result := a.assertCall("alice", grantbroker.IssuerUnavailable)
			assertBetween(t, "the agent's Retry-After", grantbroker.AsError(result.err).RetryAfter, 119*time.Second, 120*time.Second)
			for range 100 {
				synctest.Sleep(time.Second)
				b.assertCall("alice", grantbroker.IssuerUnavailable) // the grant's back-off applies to all replicas
				a.assertCall("bob", noError)                         // and to no other grant
			}
			synctest.Sleep(15 * time.Second)
			assertEqual(t, "reasons", callConcurrently([]string{"bob", "alice"}, a, b), reasonCounts{noError: 2})
			sent := env.listArrivalTimes(func(request *simulatedRequest) bool { return request.user == "alice" })
			assertBetween(t, "the back-off", sent[1].Sub(sent[0]), 120*time.Second, 121*time.Second)
		})
	}
}

func TestIssuerGetsAtMost16ConcurrentRequests(t *testing.T) {
	const issuerLatency = 500 * time.Millisecond
	for name, first := range map[string]fault{"healthy": {replyDelay: issuerLatency}, "after one 429": {reply: newRetryAfterReply(http.StatusTooManyRequests, 1), replyDelay: issuerLatency / 2}} {
		t.Run(name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				r, users := env.startReplica(), generateUsers(200)
				r.mustConnect(users...)
				synctest.Sleep(time.Hour)
				env.setFaultSelector(func(request *simulatedRequest) (f fault) {
					if request.operation == opRefresh {
						f, first = first, fault{replyDelay: issuerLatency}
					}
					return f
				})
				assertBetween(t, "calls that succeed", callConcurrently(users, r)[noError], 199, 200)
				assertEqual(t, "concurrent requests", countPeakInWindow(env.listArrivalTimes(matchOperation(opRefresh)), issuerLatency/2), 16)
			})
		})
	}
}

func TestFailingIssuerGetsIncreasingBackoff(t *testing.T) {
	for name, failure := range map[string]fault{
		"5xx":      {reply: &reply{status: http.StatusInternalServerError}},
		"429":      {reply: &reply{status: http.StatusTooManyRequests}},
		"firewall": {reply: &reply{status: http.StatusForbidden, body: "<html>Blocked"}},
		"no reply": {reply: &reply{}, replyDelay: infiniteDelay},
	} {
		t.Run(name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				r, users := env.startReplica(), generateUsers(16) // so that every grant fails in the first round
				r.mustConnect(users...)
				synctest.Sleep(time.Hour)
				env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), failure))
				var previousCount int
				for range 3 {
					previousCount = env.countRefreshes()
					for end := time.Now().Add(time.Minute); time.Now().Before(end); synctest.Sleep(time.Second) {
						assertEqual(t, "reasons", callConcurrently(users, r), reasonCounts{grantbroker.IssuerUnavailable: 16})
					}
				}
				assertBetween(t, "requests in the last minute", env.countRefreshes()-previousCount, 1, 9)

				env.setFaultSelector(selectNoFault)
				synctest.Sleep(time.Minute + min(failure.replyDelay, 2*time.Minute)) // a request that hangs must time out first
				assertEqual(t, "reasons", callConcurrently(users, r), reasonCounts{noError: 16})
			})
		})
	}
}

func TestFailingIssuerGetsFewRequestsFromReplicasThatSawNoFirstFailure(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		users := generateUsers(20)
		replicas := env.startFleetWithExpiredTokens(users)
		env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{reply: &reply{status: http.StatusInternalServerError}}))
		callConcurrently(users, replicas[0])
		runTraffic(users, time.Minute, replicas[1])
		previousCount := env.countRefreshes()
		runTraffic(users, time.Minute, replicas[1])
		assertBetween(t, "requests in the second minute", env.countRefreshes()-previousCount, 1, 15)
	})
}

func TestOneFailingGrantDoesNotDelayOthers(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		r.mustConnect("alice", "bob")
		synctest.Sleep(time.Hour)
		env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{reply: &reply{status: http.StatusInternalServerError}}))
		for range 10 {
			synctest.Sleep(time.Minute)
			r.assertCall("alice", grantbroker.IssuerUnavailable)
		}
		env.setFaultSelector(selectNoFault)
		assertBetween(t, "bob's wait", r.assertCall("bob", noError).brokerLatency, 0, 1100*time.Millisecond)
	})
}

func TestWrongAudienceCostsOneUserOneRequestAMinute(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		replicas := []*replica{env.startReplica(), env.startReplica(), env.startReplica()}
		replicas[0].mustConnect("alice")
		env.withLock(func() { env.issuer.rejectsUser = matchAllUsers })
		for i := range 1000 {
			replicas[i%3].assertCall("alice", grantbroker.TokenRejected)
			synctest.Sleep(270 * time.Millisecond)
		}
		assertEqual(t, "requests in the busiest minute", countPeakInWindow(env.listArrivalTimes(matchOperation(opRefresh)), time.Minute), 1)
		assertBetween(t, "suppressed", replicas[0].sumMetric("refreshes_suppressed_total", "cool_down"), 325, 334)

		// Expiry ignores the cool-down.
		synctest.Sleep(time.Hour - 20*time.Second)
		env.withLock(func() { env.issuer.rejectsUser = nil })
		replicas[0].assertCall("alice", noError)
	})
}

func TestWrongAudienceOpensTheBreakerAndAFixNeedsNoRefresh(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		replicas, users := []*replica{env.startReplica(), env.startReplica(), env.startReplica()}, generateUsers(300)
		replicas[0].mustConnect(users...)
		env.withLock(func() { env.issuer.rejectsUser = matchAllUsers })
		for range 9 {
			synctest.Sleep(20 * time.Second)
			assertEqual(t, "reasons", callConcurrently(users, replicas...), reasonCounts{grantbroker.TokenRejected: 300})
		}
		assertEqual(t, "requests in the busiest minute", countPeakInWindow(env.listArrivalTimes(matchOperation(opRefresh)), time.Minute), 3*(25+5))
		assertEqual(t, "breaker_open", replicas[0].sumMetric("breaker_open"), 1)
		requestedCount := replicas[0].sumMetric("refreshes_suppressed_total") + replicas[0].sumMetric("token_requests_total", "refresh_token")
		assertEqual(t, "one replica's refreshes, sent or suppressed", requestedCount, 900)

		env.withLock(func() { env.issuer.rejectsUser = nil })
		previousCount := env.countRefreshes()
		assertEqual(t, "reasons", callConcurrently(users, replicas...), reasonCounts{noError: 300})
		assertEqual(t, "further requests", env.countRefreshes()-previousCount, 0)
		synctest.Sleep(time.Minute)
		assertEqual(t, "breaker_open", replicas[0].sumMetric("breaker_open"), 0)
	})
}

func TestRejectedAccountsOpenTheBreakerOnlyAt25(t *testing.T) {
	for rejectedCount, expected := range map[int]reasonCounts{24: {noError: 100}, 25: {grantbroker.TokenRejected: 100}} {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			r, users := env.startReplica(), generateUsers(100)
			var disabled []string
			for _, user := range generateUsers(rejectedCount) {
				disabled = append(disabled, "disabled "+user)
			}
			r.mustConnect(slices.Concat(users, disabled)...)
			env.withLock(func() { env.issuer.rejectsUser = func(user string) bool { return strings.HasPrefix(user, "disabled") } })
			callConcurrently(disabled, r)
			env.withLock(env.issuer.invalidateAccessTokens)
			assertEqual(t, "reasons", callConcurrently(users, r), expected)
		})
	}
}

func TestBurstDoesNotOverloadASlowStore(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		replicas, users := []*replica{env.startReplica(), env.startReplica(), env.startReplica()}, generateUsers(600)
		replicas[0].mustConnect(users...)
		env.withLock(env.issuer.invalidateAccessTokens)
		env.setFaultSelector(selectQueueingDelay((*simulatedRequest).isStoreRequest, 5*time.Millisecond))
		assertEqual(t, "reasons", callConcurrently(users, replicas...), reasonCounts{noError: 600})
		assertEqual(t, "refreshes", env.countRefreshes(), 600)
	})
}

func TestBurstDoesNotQueueForAHangingStore(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r, users := env.startReplica(), generateUsers(600)
		r.mustConnect(users...)
		synctest.Sleep(2 * time.Minute)
		env.setFaultSelector(hangStoreRequests)
		startedAt := time.Now()
		assertEqual(t, "reasons", callConcurrently(users, r), reasonCounts{noError: 600})
		assertBetween(t, "the longest wait", time.Since(startedAt), 0, 4100*time.Millisecond)
	})
}
