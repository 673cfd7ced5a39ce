package grantbroker_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
)

var (
	refuseStoreRequests = selectFaultIf((*simulatedRequest).isStoreRequest, fault{refused: true})
	hangStoreRequests   = selectFaultIf((*simulatedRequest).isStoreRequest, fault{refused: true, requestDelay: infiniteDelay})
)

// startGrantReadCounter returns a function that reports the number of grant reads since this call.
func (env *testEnvironment) startGrantReadCounter() func() int {
	var readCount int
	env.withLock(func() {
		env.onRequestEnd = func(request *simulatedRequest) {
			if request.operation == opGet && request.isGrantRequest() {
				readCount++
			}
		}
	})
	return func() int { return env.readWithLock(func() int { return readCount }) }
}

func TestRowIsReloadedInBackgroundAndThenSynchronously(t *testing.T) {
	for name, c := range map[string]struct {
		isFeedReadable   bool
		softTTL, hardTTL time.Duration
	}{"with the feed": {true, 570 * time.Second, 10 * time.Minute}, "without the feed": {false, 30 * time.Second, time.Minute}} {
		t.Run(name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				r := env.startReplica()
				r.mustConnect("alice")
				r.assertCall("alice", noError) // the replica sees the consent in the feed
				synctest.Sleep(3 * time.Second)
				r.assertCall("alice", noError) // and reads the row once more
				env.setFaultSelector(selectFaultIf(matchKey(record.ChangesKey), fault{refused: !c.isFeedReadable}))
				getReadCount := env.startGrantReadCounter()
				for _, step := range []struct {
					delay          time.Duration
					expectedReads  int
					expectedToWait bool
				}{{c.softTTL - time.Second, 0, false}, {time.Second, 1, false}, {c.hardTTL - time.Second, 2, false}, {c.hardTTL + time.Second, 3, true}} {
					synctest.Sleep(step.delay)
					_, err := r.Call(t.Context(), grantbroker.Caller{User: "alice"})
					assertEqual(t, fmt.Sprint("waiting for the row after ", step.delay), getReadCount() == step.expectedReads && step.expectedReads > 0, step.expectedToWait)
					synctest.Sleep(30 * time.Millisecond)
					assertEqual(t, fmt.Sprint("error and reads after ", step.delay), []any{err, getReadCount()}, []any{nil, step.expectedReads})
				}
			})
		})
	}
}

func TestStreamOutlivesARefreshButNotADisconnectAndANewConsent(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		localReplica, there := env.startReplica(), env.startReplica()
		localReplica.mustConnect("alice")
		stream := there.assertCall("alice", noError).call
		synctest.Sleep(2 * time.Hour)
		localReplica.assertCall("alice", noError)
		assertEqual(t, "connected after a refresh", stream.IsStillConnected(t.Context()), true)

		assertEqual(t, "disconnecting", localReplica.Disconnect(t.Context(), "alice"), nil)
		localReplica.mustConnect("alice")
		synctest.Sleep(time.Minute)
		assertEqual(t, "connected after a disconnect", stream.IsStillConnected(t.Context()), false)
	})
}

func TestCachedTokenServesUntilItExpiresWhileTheStoreIsDown(t *testing.T) {
	for name, outage := range map[string]func(*simulatedRequest) fault{"refusing": refuseStoreRequests, "hanging": hangStoreRequests} {
		t.Run(name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				r := env.startReplica()
				r.mustConnect("alice")
				env.startReplica().mustConnect("bob")
				env.setFaultSelector(outage)
				for range 59 {
					synctest.Sleep(58 * time.Second)
					assertBetween(t, "a cached call's wait", r.assertCall("alice", noError).brokerLatency, 0, 2*time.Second)
				}
				assertEqual(t, "tokens sent for an uncached user", len(r.assertCall("bob", grantbroker.StoreUnavailable).sentTokens), 0)
				synctest.Sleep(3 * time.Minute)
				r.assertCall("alice", grantbroker.StoreUnavailable)
				assertEqual(t, "refreshes", env.countRefreshes(), 0)
				assertBetween(t, "suppressed", r.sumMetric("refreshes_suppressed_total", "store_unavailable"), 1, 59)

				env.setFaultSelector(selectNoFault)
				r.assertCall("alice", noError)
				r.assertCall("bob", noError)
			})
		})
	}
}

func TestStreamIsNotSlowedByAHangingStore(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		r.mustConnect("alice")
		stream := r.assertCall("alice", noError).call
		env.setFaultSelector(hangStoreRequests)
		synctest.Sleep(2 * time.Hour) // the stream outlives its token
		startedAt := time.Now()
		for range 100 {
			assertEqual(t, "connected", stream.IsStillConnected(t.Context()), true)
		}
		assertBetween(t, "the delay to 100 events", time.Since(startedAt), 0, 2*time.Second)
	})
}

func TestShortTokenIsRefreshedBeforeExpiryAndNotPerCall(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		env.issuer.tokenTTL = time.Minute
		replicas := []*replica{env.startReplica(), env.startReplica(), env.startReplica()}
		replicas[0].mustConnect("alice")
		runTraffic([]string{"alice", "alice", "alice"}, 4*time.Second, replicas...) // until each has seen the consent in the feed
		for i := range 600 {
			result := replicas[i%3].assertCall("alice", noError)
			assertEqual(t, "a call's wait and sends", []any{result.brokerLatency, len(result.sentTokens)}, []any{"0s", 1})
			synctest.Sleep(time.Second)
		}
		// Each token is replaced between 45 and 53 s after it is issued.
		assertBetween(t, "refreshes in 10 minutes", env.countRefreshes(), 11, 13)
	})
}

func TestTokenOfUnknownExpiryIsUsedUntilRejected(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		env.issuer.tokenTTL = 0
		r := env.startReplica()
		r.mustConnect("alice")
		synctest.Sleep(1000 * time.Hour)
		r.assertCall("alice", noError)
		assertEqual(t, "refreshes", env.countRefreshes(), 0)
		env.withLock(env.issuer.invalidateAccessTokens)
		r.assertCall("alice", noError)
		assertEqual(t, "refreshes", r.sumMetric("token_requests_total", "refresh_token", "unauthorized", "success"), 1)
	})
}

func TestReplicaNeverRevertsToAnEndedConsent(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		r.mustConnect("alice")
		synctest.Sleep(time.Minute)
		env.setFaultSelector(selectFaultIf(matchKey("/revoke"), fault{refused: true}))
		assertEqual(t, "disconnecting", r.Disconnect(t.Context(), "alice"), nil)
		env.setFaultSelector(selectFaultIf(matchOperation(opGet), fault{readLag: 55 * time.Second}))
		for range 90 {
			assertEqual(t, "tokens sent", len(r.assertCall("alice", grantbroker.ConsentRequired).sentTokens), 0)
			synctest.Sleep(time.Second)
		}
	})
}
