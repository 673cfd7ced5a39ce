package grantbroker_test

import (
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

// startReplicasWithExpiredToken returns replicas for which alice's token has just expired.
func (env *testEnvironment) startReplicasWithExpiredToken() (a, b *replica) {
	a, b = env.startReplica(), env.startReplica()
	a.mustConnect("alice")
	b.assertCall("alice", noError)
	synctest.Sleep(time.Hour)
	return a, b
}

// runAtNextRotation runs event, with env.mu held, when the next refresh token is redeemed.
func (env *testEnvironment) runAtNextRotation(event func()) {
	env.withLock(func() {
		env.issuer.onRotation = func(token, *simulatedRequest) {
			env.issuer.onRotation = nil
			event()
		}
	})
}

// selectFaultOnce returns a fault selector that gives f to the first request that matches.
func selectFaultOnce(matches func(*simulatedRequest) bool, f fault) func(*simulatedRequest) fault {
	var done bool
	return selectFaultIf(func(request *simulatedRequest) bool {
		isFirstMatch := !done && matches(request)
		done = done || isFirstMatch
		return isFirstMatch
	}, f)
}

// killAtLeaseWrite kills r when its lease is written, before it sends the token request.
func (env *testEnvironment) killAtLeaseWrite(r *replica) {
	env.withLock(func() { env.store.onWrite = func(string) { r.killed = true } })
	r.sendCall("alice")
}

func TestConcurrentCallsOnManyReplicasShareOneRefresh(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{replyDelay: 200 * time.Millisecond}))
		assertEqual(t, "reasons", callConcurrently(slices.Repeat([]string{"alice"}, 50), a, b), reasonCounts{noError: 50})
		assertEqual(t, "refreshes", env.countRefreshes(), 1)
		countSuppressed := func(reason string) int {
			return a.sumMetric("refreshes_suppressed_total", reason) + b.sumMetric("refreshes_suppressed_total", reason)
		}
		assertEqual(t, "suppressed as joined and as already_refreshed", []int{countSuppressed("joined"), countSuppressed("already_refreshed")}, []int{48, 1})
	})
}

func TestUnknownOutcomeIsRetriedTwiceAtOneSecondIntervals(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, _ := env.startReplicasWithExpiredToken()
		env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{reply: &reply{status: http.StatusBadGateway}}))
		a.assertCall("alice", grantbroker.IssuerUnavailable)
		sent := env.listArrivalTimes(matchOperation(opRefresh))
		assertEqual(t, "requests", len(sent), 3)
		assertBetween(t, "time from the first request to the last", sent[len(sent)-1].Sub(sent[0]), 2*time.Second, 2100*time.Millisecond)
		assertEqual(t, "token_requests_total", a.sumMetric("token_requests_total", "unknown"), 3)

		env.setFaultSelector(selectNoFault)
		a.assertCall("alice", noError)
	})
}

func TestLostReplyIsRecoveredByAGracePeriodOrCounted(t *testing.T) {
	for _, c := range []struct {
		name         string
		grace, lag   time.Duration
		expected     grantbroker.Reason
		expectedLost int
	}{
		{"grace", 15 * time.Second, 0, noError, 0},
		{"grace and a lagging store", 15 * time.Second, 50 * time.Second, noError, 0},
		{"no grace", 0, 0, grantbroker.ConsentRequired, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				env.issuer.gracePeriod = c.grace
				a, _ := env.startReplicasWithExpiredToken()
				loseReply := selectFaultOnce(matchOperation(opRefresh), fault{replyDelay: 5 * time.Second, replyLost: true})
				env.setFaultSelector(func(request *simulatedRequest) fault {
					f := loseReply(request)
					f.readLag = c.lag
					return f
				})
				a.assertCall("alice", c.expected)
				assertEqual(t, "lost", a.sumMetric("grants_lost_total", "lost_reply"), c.expectedLost)
			})
		})
	}
}

func TestRequestWithNoReplyIsRepeatedOnlyAfterItsTimeout(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.setFaultSelector(selectFaultOnce(matchOperation(opRefresh), fault{reply: &reply{}, replyDelay: infiniteDelay}))
		runTraffic([]string{"alice", "alice"}, 130*time.Second, a, b)
		a.assertCall("alice", noError)
		sent := env.listArrivalTimes(matchOperation(opRefresh))
		assertEqual(t, "requests", len(sent), 2)
		assertBetween(t, "the time between them", sent[len(sent)-1].Sub(sent[0]), 2*time.Minute, 125*time.Second)
	})
}

func TestLeaseOfAKilledHolderIsTakenOver(t *testing.T) {
	for _, lag := range []time.Duration{0, time.Second} {
		t.Run("lag "+lag.String(), func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				a, b := env.startReplicasWithExpiredToken()
				c := env.startReplica()
				env.killAtLeaseWrite(a)
				env.setFaultSelector(selectFaultIf(matchOperation(opGet), fault{readLag: lag}))
				startedAt := time.Now()
				assertEqual(t, "reasons", callConcurrently([]string{"alice", "alice"}, b, c), reasonCounts{noError: 2})
				assertBetween(t, "the wait", time.Since(startedAt), 19*time.Second, 24*time.Second)
				assertEqual(t, "refreshes", env.countRefreshes(), 1)
				assertEqual(t, "takeovers", b.sumMetric("lease_takeovers_total")+c.sumMetric("lease_takeovers_total"), 1)
			})
		})
	}
}

func TestHolderKilledAfterTheRotationIsCounted(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.runAtNextRotation(func() { a.killed = true })
		a.sendCall("alice")
		b.assertCall("alice", grantbroker.ConsentRequired)
		assertEqual(t, "lost", b.sumMetric("grants_lost_total", "lost_holder"), 1)
	})
}

func TestRevokedGrantIsNotCountedAsLost(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.withLock(func() { env.issuer.families[0].revoked = true })
		a.assertCall("alice", grantbroker.ConsentRequired)
		b.assertCall("alice", grantbroker.ConsentRequired)
		assertEqual(t, "refreshes and losses", []int{env.countRefreshes(), a.sumMetric("grants_lost_total")}, []int{1, 0})
	})
}

// The holder keeps running, so a waiting replica must never redeem the old token.
func TestSharedOutageNeverLeadsToATakeover(t *testing.T) {
	for name, isDown := range map[string]func(request *simulatedRequest, elapsed time.Duration) bool{
		"down":            func(*simulatedRequest, time.Duration) bool { return true },
		"refusing writes": func(request *simulatedRequest, _ time.Duration) bool { return request.operation == opPut },
		// Each gap is long enough for a waiting replica's write, and falls between the holder's.
		"refusing writes but for short gaps": func(request *simulatedRequest, elapsed time.Duration) bool {
			offset := elapsed % (5 * time.Second)
			return request.operation == opPut && (offset < 300*time.Millisecond || offset > 900*time.Millisecond)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				a, b := env.startReplicasWithExpiredToken()
				env.runAtNextRotation(func() {
					startedAt := time.Now()
					env.selectFault = selectFaultIf(func(request *simulatedRequest) bool {
						return request.isStoreRequest() && isDown(request, time.Since(startedAt))
					}, fault{refused: true})
				})
				a.assertCall("alice", noError)
				assertEqual(t, "unsaved", a.sumMetric("unsaved_grants"), 1)
				for end := time.Now().Add(2 * time.Minute); time.Now().Before(end); synctest.Sleep(time.Second) {
					result := b.sendCall("alice")
					if result.reason == grantbroker.ConsentRequired {
						t.Fatal("alice's call returned consent_required")
					}
				}
				env.setFaultSelector(selectNoFault)
				assertBetween(t, "the wait after the outage", b.assertCall("alice", noError).brokerLatency, 0, 2*time.Second)
				assertEqual(t, "refreshes and unsaved", []int{env.countRefreshes(), a.sumMetric("unsaved_grants")}, []int{1, 0})
			})
		})
	}
}

func TestUnsavedGrantIsNotEvicted(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r, others := env.startReplicaWithOptions(grantbroker.Options{CacheBytes: 1}), generateUsers(20)
		r.mustConnect("alice")
		synctest.Sleep(time.Hour)
		r.mustConnect(others...)
		env.runAtNextRotation(func() { env.selectFault = selectFaultIf(matchOperation(opPut), fault{refused: true}) })
		r.assertCall("alice", noError)
		assertEqual(t, "reasons", callConcurrently(others, r), reasonCounts{noError: 20})
		r.assertCall("alice", noError) // although a read returns the old token

		env.setFaultSelector(refuseStoreRequests)
		synctest.Sleep(2 * time.Minute)
		r.assertCall(others[0], grantbroker.StoreUnavailable)
		r.assertCall("alice", noError)

		// The store's refresh token is already redeemed, so there can be no refresh yet.
		env.withLock(env.issuer.invalidateAccessTokens)
		r.assertCall("alice", grantbroker.StoreUnavailable)
		assertEqual(t, "suppressed", r.sumMetric("refreshes_suppressed_total", "unsaved"), 1)
		env.setFaultSelector(selectNoFault)
		synctest.Sleep(1100 * time.Millisecond)
		r.assertCall("alice", noError)
		assertEqual(t, "refreshes", env.countRefreshes(), 2)
	})
}

func TestDisconnectOrNewConsentOverridesAConcurrentRefresh(t *testing.T) {
	for name, disconnect := range map[string]bool{"disconnect": true, "consent": false} {
		t.Run(name, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				a, b := env.startReplicasWithExpiredToken()
				env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{replyDelay: time.Second}))
				racing := make(chan callResult)
				go func() { racing <- a.sendCall("alice") }()
				synctest.Sleep(500 * time.Millisecond)
				if disconnect {
					assertEqual(t, "disconnecting", b.Disconnect(t.Context(), "alice"), nil)
					result := <-racing
					assertEqual(t, "the racing call", []any{result.reason, len(result.sentTokens)}, []any{grantbroker.ConsentRequired, 0})
					assertEqual(t, "revocations, of the old token and of the rotated one", len(env.listArrivalTimes(matchKey("/revoke"))), 2)
					return
				}
				b.mustConnect("alice")
				assertEqual(t, "the racing call sent", (<-racing).sentTokens, []token{{family: 1}})
				assertEqual(t, "revocations", len(env.listArrivalTimes(matchKey("/revoke"))), 0)
			})
		})
	}
}

func TestHolderSavesAlthoughItsReadsLag(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.runAtNextRotation(func() {
			failOnce := selectFaultOnce(matchOperation(opPut), fault{refused: true})
			env.selectFault = func(request *simulatedRequest) fault {
				if request.sender == a && request.operation == opGet {
					return fault{readLag: 50 * time.Second}
				}
				return failOnce(request)
			}
		})
		a.assertCall("alice", noError)
		assertBetween(t, "another replica's wait", b.assertCall("alice", noError).brokerLatency, 0, time.Second)
	})
}

func TestUnsavedGrantToleratesStaleReadsForAMinute(t *testing.T) {
	for _, c := range []struct {
		duration     time.Duration
		expected     grantbroker.Reason
		expectedLost int
	}{{55 * time.Second, noError, 0}, {65 * time.Second, grantbroker.ConsentRequired, 1}} {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, _ := env.startReplicasWithExpiredToken()
			env.runAtNextRotation(func() {
				env.selectFault = func(request *simulatedRequest) fault {
					return fault{refused: request.operation == opPut, readLag: infiniteDelay}
				} // the row is missing
			})
			a.assertCall("alice", noError)
			synctest.Sleep(c.duration)
			env.setFaultSelector(selectNoFault)
			synctest.Sleep(2 * time.Second)
			assertEqual(t, "lost", a.sumMetric("grants_lost_total", "store_behind"), c.expectedLost)
			a.assertCall("alice", c.expected)
		})
	}
}

func TestNoCallWaitsOver25s(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.killAtLeaseWrite(a)
		// Another replica takes over and finds the grant revoked, just as b's call times out.
		// Then the store is slow to confirm it.
		b.sendCall("bob")
		c, startedAt := env.startReplica(), time.Now()
		env.withLock(func() { env.issuer.families[0].revoked = true })
		env.setFaultSelector(func(request *simulatedRequest) fault {
			if request.operation == opRefresh {
				return fault{replyDelay: time.Until(startedAt.Add(24 * time.Second))}
			}
			if request.sender == b && !request.isGrantRequest() {
				return fault{replyDelay: 1950 * time.Millisecond}
			}
			return fault{}
		})
		go c.sendCall("alice")
		synctest.Sleep(700 * time.Millisecond)
		assertBetween(t, "the wait", b.sendCall("alice").brokerLatency, 23*time.Second, 25*time.Second)
	})
}

func TestDrain(t *testing.T) {
	t.Run("serves cached tokens and starts no refresh", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, b := env.startReplicasWithExpiredToken()
			a.mustConnect("bob")
			a.broker.Drain()
			a.assertCall("bob", noError)
			a.assertCall("alice", grantbroker.IssuerUnavailable)
			assertEqual(t, "refreshes and suppressed", []int{env.countRefreshes(), a.sumMetric("refreshes_suppressed_total", "shutdown")}, []int{0, 1})
			assertBetween(t, "another replica's wait", b.assertCall("alice", noError).brokerLatency, 0, time.Second)
		})
	})
	t.Run("releases a lease that it has not used", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, b := env.startReplicasWithExpiredToken()
			env.setFaultSelector(selectFaultOnce(matchOperation(opPut), fault{replyDelay: time.Second}))
			assertEqual(t, "closing took under 2 s", closeDuringCall(a, 500*time.Millisecond) < 2*time.Second, true)
			assertEqual(t, "refreshes", env.countRefreshes(), 0)
			assertBetween(t, "another replica's wait", b.assertCall("alice", noError).brokerLatency, 0, time.Second)
		})
	})
	t.Run("waits for a reply and a save", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, b := env.startReplicasWithExpiredToken()
			env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{replyDelay: 8 * time.Second}))
			env.runAtNextRotation(func() { env.selectFault = refuseStoreRequests })
			time.AfterFunc(20*time.Second, func() { env.setFaultSelector(selectNoFault) })
			assertBetween(t, "closing took", closeDuringCall(a, time.Second), 19*time.Second, 21*time.Second)
			b.assertCall("alice", noError)
			assertEqual(t, "refreshes", env.countRefreshes(), 1)
		})
	})
	t.Run("starts no retry after 15 s", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, _ := env.startReplicasWithExpiredToken()
			env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{reply: &reply{status: http.StatusBadGateway}, replyDelay: 10 * time.Second}))
			assertBetween(t, "closing took", closeDuringCall(a, time.Second), 20*time.Second, 21*time.Second)
			assertEqual(t, "refreshes", env.countRefreshes(), 2)
		})
	})
	t.Run("abandons a reply at 30 s, and counts the grant", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, _ := env.startReplicasWithExpiredToken()
			env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{replyDelay: time.Minute}))
			assertEqual(t, "closing took", closeDuringCall(a, time.Second), 30*time.Second)
			assertEqual(t, "lost", a.sumMetric("grants_lost_total", "shutdown"), 1)
		})
	})
	t.Run("abandons a save at 30 s", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, _ := env.startReplicasWithExpiredToken()
			env.runAtNextRotation(func() { env.selectFault = hangStoreRequests })
			assertEqual(t, "closing took", closeDuringCall(a, time.Second), 30*time.Second)
			assertEqual(t, "lost", a.sumMetric("grants_lost_total", "shutdown"), 1)
		})
	})
	t.Run("does not wait for a store when there is nothing to lose", func(t *testing.T) {
		runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
			a, _ := env.startReplicasWithExpiredToken()
			env.withLock(func() { env.store.onWrite = func(string) { env.selectFault = refuseStoreRequests } })
			env.setFaultSelector(selectFaultIf(matchOperation(opPut), fault{replyDelay: infiniteDelay}))
			assertBetween(t, "closing took", closeDuringCall(a, 11*time.Second), 0, time.Second) // after the write's timeout
		})
	})
}

// closeDuringCall closes r at offset after the start of a call for alice, and returns how long Close took.
func closeDuringCall(r *replica, offset time.Duration) time.Duration {
	var call sync.WaitGroup
	defer call.Wait()
	call.Go(func() { r.sendCall("alice") })
	synctest.Sleep(offset)
	startedAt := time.Now()
	r.broker.Close()
	r.kill()
	return time.Since(startedAt)
}

func TestPendingSaveDoesNotRestoreAnEndedConsent(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		a, b := env.startReplicasWithExpiredToken()
		env.runAtNextRotation(func() { env.selectFault = selectFaultIf(matchOperation(opPut), fault{refused: true}) })
		a.assertCall("alice", noError)

		// The following steps happen between two attempts to save.
		synctest.Sleep(10 * time.Millisecond)
		env.setFaultSelector(selectNoFault)
		b.mustConnect("alice")
		_, err := grantbroker.ListConnections(t.Context(), []*grantbroker.Upstream{a.Upstream}, "alice")
		assertEqual(t, "reading the new consent", err, nil)
		env.withLock(env.issuer.invalidateAccessTokens)
		assertEqual(t, "tokens sent", a.sendCall("alice").sentTokens, []token{{family: 1}})

		synctest.Sleep(time.Second)
		a.assertCall("alice", noError)
	})
}
