package grantbroker_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

func (env *testEnvironment) countFlows() (flowCount int) {
	env.withLock(func() {
		for key := range env.store.history {
			if strings.HasPrefix(key, "flows/") && env.store.getRevisionAt(key, time.Now()).value != nil {
				flowCount++
			}
		}
	})
	return flowCount
}

func (r *replica) beginFlow(user string) (grantbroker.Flow, error) {
	return r.BeginConsent(r.env.t.Context(), grantbroker.ConsentRequest{User: user})
}

func getReason(_ any, err error) grantbroker.Reason {
	if err == nil {
		return noError
	}
	return grantbroker.AsError(err).Reason
}

func TestExpiredFlowsAreRejectedAndRemoved(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		killed, r := env.startReplica(), env.startReplica()
		flow, _ := killed.beginFlow("alice")
		killed.kill()
		synctest.Sleep(time.Minute)
		assertEqual(t, "bob's new flow", getReason(r.beginFlow("bob")), noError)
		assertEqual(t, "flows", env.countFlows(), 2)

		synctest.Sleep(grantbroker.FlowTTL - 58*time.Second)
		assertEqual(t, "a late callback", getReason(r.FinishConsent("alice", url.Values{"state": {flow.State}, "code": {"alice"}})), grantbroker.UnknownFlow)
		synctest.Sleep(time.Minute)
		assertEqual(t, "flows", env.countFlows(), 0)
	})
}

func TestFlowOpenedDuringTheLastSweepIsRemovedToo(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		env.setFaultSelector(selectFaultIf(matchKey("flows"), fault{requestDelay: time.Second, replyDelay: 10 * time.Second}))
		r.mustConnect("alice")
		synctest.Sleep(5 * time.Second) // the sweep's list was empty, and the reply is still in transit
		assertEqual(t, "bob's new flow", getReason(r.beginFlow("bob")), noError)
		synctest.Sleep(2 * grantbroker.FlowTTL)
		assertEqual(t, "flows", env.countFlows(), 0)
	})
}

func TestOpenFlowsAreLimitedPerUser(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		for range 64 {
			assertEqual(t, "a flow within the limit", getReason(r.beginFlow("alice")), noError)
		}
		assertEqual(t, "a flow over the limit", getReason(env.startReplica().beginFlow("alice")), grantbroker.TooManyFlows)
		r.mustConnect("bob")
		synctest.Sleep(grantbroker.FlowTTL)
		r.mustConnect("alice")
	})
}

func TestDiscoveryIsRenewedByItsCacheHeadersWithinBounds(t *testing.T) {
	for header, ttl := range map[string]time.Duration{
		"":                 time.Hour,
		"max-age=1200":     20 * time.Minute,
		"max-age=1":        5 * time.Minute,
		"no-store":         5 * time.Minute,
		"max-age=31536000": 24 * time.Hour,
	} {
		t.Run(header, func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				env.issuer.cacheControl, env.issuer.tokenTTL = header, 0
				a, b := env.startReplica(), env.startReplica()
				a.mustConnect("alice")
				for end := time.Now().Add(ttl * 5 / 2); time.Now().Before(end); synctest.Sleep(ttl / 20) {
					a.assertCall("alice", noError)
					b.assertCall("alice", noError)
				}
				fetched := env.listArrivalTimes(matchKey(issuerMetadataPath))
				assertEqual(t, "fetches by the whole fleet", len(fetched), 3)
				if !t.Failed() {
					assertBetween(t, "interval between fetches", fetched[1].Sub(fetched[0]), ttl, ttl+ttl/10+30*time.Second)
				}
			})
		})
	}
}

func TestLastValidDiscoveryServesUntilReplaced(t *testing.T) {
	for _, status := range []int{http.StatusInternalServerError, http.StatusNotFound} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
				env.startReplica().mustConnect("alice")
				synctest.Sleep(25 * time.Hour)
				env.setFaultSelector(selectFaultIf(func(request *simulatedRequest) bool { return strings.HasPrefix(request.key, "/.well-known/") }, fault{reply: &reply{status: status}}))
				r := env.startReplica()
				for range 300 {
					r.assertCall("alice", noError)
					synctest.Sleep(time.Second)
				}
				r.mustConnect("bob")
				assertBetween(t, "attempts in 5 minutes", r.sumMetric("discoveries_total", "issuer_unavailable"), 1, 11)

				env.setFaultSelector(selectNoFault)
				synctest.Sleep(time.Minute)
				r.assertCall("alice", noError)
				assertEqual(t, "renewals", r.sumMetric("discoveries_total", "success"), 1)
			})
		})
	}
}

func TestExpiredClientSecretLeadsToOneNewRegistration(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		env.issuer.secretTTL = 24 * time.Hour
		replicas, users := []*replica{env.startReplica(), env.startReplica(), env.startReplica()}, generateUsers(9)
		replicas[0].mustConnect(users...)
		synctest.Sleep(25 * time.Hour)
		assertEqual(t, "reasons", callConcurrently(users, replicas...), reasonCounts{grantbroker.ConsentRequired: 9})

		var consents sync.WaitGroup
		for i, user := range users {
			consents.Go(func() { assertEqual(t, "connecting again", replicas[i%3].connectUser(user), nil) })
		}
		consents.Wait()
		assertEqual(t, "registrations", len(env.listArrivalTimes(matchKey("/register"))), 2)
		synctest.Sleep(2 * time.Hour)
		assertEqual(t, "reasons", callConcurrently(users, replicas...), reasonCounts{noError: 9})
	})
}

func TestRegistrationOfAKilledReplicaIsTakenOver(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		killed, r := env.startReplica(), env.startReplica()
		env.withLock(func() {
			env.store.onWrite = func(key string) { killed.killed = killed.killed || strings.HasPrefix(key, "clients/") }
		})
		assertEqual(t, "the killed replica's new flow", getReason(killed.beginFlow("alice")), grantbroker.StoreUnavailable)
		r.mustConnect("alice")
		assertEqual(t, "registrations", len(env.listArrivalTimes(matchKey("/register"))), 1)
	})
}
