//go:build chaos

package chaos

import (
	"net/http"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// CPU-bound tests run serially. Tests that mostly wait run in parallel.

func TestVaultOutageAfterARotation(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]func(*harness.RaftVault) (end func()){
		"suspended": func(v *harness.RaftVault) func() {
			v.Signal(syscall.SIGSTOP)
			return func() { v.Signal(syscall.SIGCONT) }
		},
		"killed and restarted": func(v *harness.RaftVault) func() {
			v.Stop()
			return v.Restart
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			vault := harness.NewRaftVault(t)
			env := newTestEnvironment(harness.NewFleetOn(t, vault.Vault), "alice")
			env.assertOnAllReplicas("alice", outcomeOK)
			holder := env.replica(0)
			finish := env.holdRotation(holder, "alice")
			end := outage(vault)
			assertEqual(t, "the call", finish(), outcomeOK)

			otherReplicas := outcomeCounts{}
			repeatFor(2*time.Minute, time.Second, func(index int) {
				assertEqual(t, "a call on the holder", callWhoami(holder, "alice"), outcomeOK)
				assertEqual(t, "unsaved_grants", holder.SumMetric("unsaved_grants"), 1)
				otherReplicas[callWhoami(env.replica(1+index%2), "alice")]++
			})
			end()
			recoveryTime := time.Now()
			harness.WaitUntil(t, "the save", func() bool { return holder.SumMetric("unsaved_grants") == 0 })
			t.Logf("Vault %s for 2 minutes: calls on the holder ok, on other replicas %v, saved %v after recovery", name, otherReplicas, roundedSince(recoveryTime))
			assertEqual(t, "calls on other replicas", otherReplicas, outcomeCounts{"store_unavailable": max(1, otherReplicas["store_unavailable"])})

			env.assertOnAllReplicas("alice", outcomeOK)
			env.Issuer.InvalidateAccessTokens()
			assertEqual(t, "a call that uses the saved refresh token", callWhoami(env.replica(1), "alice"), outcomeOK)
			assertEqual(t, "token requests and grants lost", []int{len(env.refreshTimes()), env.sumMetric("grants_lost_total")}, []int{2, 0})
		})
	}
}

func TestSIGTERMWithAHungCall(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t), "alice")
	agent := env.openEventStream(env.replica(0), "alice")
	go func() { _, _ = agent.Agent.Call(t.Context(), "wait") }() // aborted by the shutdown
	harness.WaitUntil(t, "the call to be in progress", func() bool {
		return slices.ContainsFunc(env.Notes.Requests(servers.MCPPath), func(r servers.Request) bool { return r.RPCName() == "tools/call wait" && r.Status != 0 })
	})
	elapsed := env.terminateDuringRefresh("alice")
	close(env.Notes.Release)
	t.Logf("SIGTERM with a hung call: token saved, exit after %v", elapsed)
	assertAtMost(t, "the exit", elapsed, 30*time.Second)
}

func TestSIGKILLOfALeaseHolder(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t), "alice")
	holder := env.replica(0)
	env.interceptRefreshes(func(http.ResponseWriter, *http.Request, http.Handler) { holder.Kill() }) // the issuer never sees it
	env.Issuer.InvalidateAccessTokens()
	callWhoami(holder, "alice")
	env.interceptRefreshes(nil)

	env.replicas = env.replicas[1:]
	actual, longest := env.callConcurrently(slices.Repeat([]string{"alice"}, 20))
	t.Logf("holder killed: calls %v, longest %v, %d takeover", actual, longest, env.sumMetric("lease_takeovers_total"))
	assertEqual(t, "calls", actual, outcomeCounts{outcomeOK: 20})
	assertEqual(t, "takeovers", env.sumMetric("lease_takeovers_total"), 1)
	assertAtMost(t, "the longest call", longest, 25*time.Second)
}

func TestIssuerFails(t *testing.T) {
	t.Parallel()
	for name, interceptor := range map[string]servers.Interceptor{
		"429":             servers.ReplyWith(http.StatusTooManyRequests, `{"error":"invalid_grant"}`),
		"500":             servers.ReplyWith(http.StatusInternalServerError, ""),
		"a firewall page": servers.ReplyWith(http.StatusForbidden, "<html>Blocked</html>", "Content-Type", "text/html"),
		"no response":     hangUntilDisconnect,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			users := generateUsers("user", 20)
			env := newTestEnvironment(harness.NewFleet(t), users...)
			env.interceptRefreshes(interceptor)
			env.Issuer.InvalidateAccessTokens()
			var calls int
			var longest time.Duration
			startTime := time.Now()
			repeatFor(2*time.Minute, 2*time.Second, func(int) {
				actual, elapsed := env.callConcurrently(slices.Repeat(users, 3))
				assertEqual(t, "calls", actual, outcomeCounts{"issuer_unavailable": 60})
				calls, longest = calls+60, max(longest, elapsed)
			})
			sent := env.refreshTimes()
			first, second := countInMinute(sent, startTime), countInMinute(sent, startTime.Add(time.Minute))

			env.interceptRefreshes(nil)
			env.Issuer.CloseClientConnections() // as a restart does; a hung request is otherwise awaited for 2 minutes
			recoveryTime := time.Now()
			harness.WaitUntil(t, "every call to succeed", func() bool {
				actual, _ := env.callConcurrently(users)
				assertEqual(t, "users who require a new consent", actual["consent_required"], 0)
				return actual[outcomeOK] == len(users)
			})
			t.Logf("the issuer returns %s: %d calls, the longest %v; %d token requests in the first minute, %d in the second; all 20 users served %v after the fix",
				name, calls, longest, first, second, roundedSince(recoveryTime))
			assertAtMost(t, "token requests in the second minute", second, first/2)
			assertAtMost(t, "the longest call", longest, 25*time.Second)
			env.assertNoGrantLost(users)
		})
	}
}

// hangUntilDisconnect is an interceptor that never responds.
func hangUntilDisconnect(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
	<-r.Context().Done()
}

// countInMinute counts the times in the minute that starts at from.
func countInMinute(times []time.Time, from time.Time) (n int) {
	for _, at := range times {
		if !at.Before(from) && at.Sub(from) < time.Minute {
			n++
		}
	}
	return n
}

func maxCountPerMinute(times []time.Time) (maximum int) {
	for _, from := range times {
		maximum = max(maximum, countInMinute(times, from))
	}
	return maximum
}

var wrongAudience = servers.MCPOptions{Stateless: true, Audience: "https://elsewhere.example/mcp"}

func TestWrongAudienceForOneUser(t *testing.T) {
	t.Parallel()
	env := newTestEnvironment(harness.NewFleet(t), "alice")
	env.Notes.SetOptions(wrongAudience)
	actual := outcomeCounts{}
	repeatFor(130*time.Second, time.Minute/200, func(index int) { actual[callWhoami(env.replica(index), "alice")]++ })
	sent := env.refreshTimes()
	t.Logf("wrong audience, one user, 130 s: calls %v, %d token requests, %d in the busiest minute", actual, len(sent), maxCountPerMinute(sent))
	assertEqual(t, "calls", actual, outcomeCounts{"token_rejected": max(1, actual["token_rejected"])})
	assertAtMost(t, "token requests in a minute", maxCountPerMinute(sent), 2)
}

func TestWrongAudienceForAThousandUsers(t *testing.T) {
	users := generateUsers("user", 1000)
	env := newTestEnvironment(harness.NewFleet(t), users...)
	env.Notes.SetOptions(wrongAudience)
	var calls int
	repeatFor(130*time.Second, 10*time.Second, func(int) {
		actual, _ := env.callConcurrently(users)
		assertEqual(t, "calls", actual, outcomeCounts{"token_rejected": len(users)})
		calls += len(users)
	})
	sent := env.refreshTimes()
	env.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	actual, _ := env.callConcurrently(users)
	t.Logf("wrong audience, 1,000 users, 130 s: %d calls, %d token requests, %d in the busiest minute; the next calls after the fix: %v",
		calls, len(sent), maxCountPerMinute(sent), actual)
	// Each of the three replicas has 25 permits a minute, and 5 more for grants that were rejected before.
	assertAtMost(t, "token requests in a minute", maxCountPerMinute(sent), 100)
	assertEqual(t, "calls after the fix", actual, outcomeCounts{outcomeOK: len(users)})
}

func TestAThousandUsersRefreshDespiteRejectedAccounts(t *testing.T) {
	users, disabled := generateUsers("user", 1000), generateUsers("disabled", 10)
	env := newTestEnvironment(harness.NewFleet(t), slices.Concat(users, disabled)...)
	env.Notes.SetOptions(servers.MCPOptions{Stateless: true, RejectedAccounts: disabled})
	rejected := func() {
		actual, _ := env.callConcurrently(slices.Repeat(disabled, 3))
		assertEqual(t, "the rejected accounts' calls", actual, outcomeCounts{"token_rejected": 30})
	}
	rejected()
	before := len(env.refreshTimes())

	var background sync.WaitGroup
	env.Issuer.InvalidateAccessTokens()
	background.Go(func() { repeatFor(2*time.Second, 200*time.Millisecond, func(int) { rejected() }) })
	actual, longest := env.callConcurrently(users)
	background.Wait()
	sent := len(env.refreshTimes()) - before
	t.Logf("1,000 invalidated with 10 rejected accounts: calls %v, longest %v; %d token requests, after %d for the rejected accounts", actual, longest, sent, before)
	assertEqual(t, "calls", actual, outcomeCounts{outcomeOK: len(users)})
	assertEqual(t, "token requests", []int{before, sent}, []int{len(disabled), len(users)})
}

func TestTwentyReplicasRegisterOnce(t *testing.T) {
	env := &testEnvironment{Fleet: harness.NewFleet(t)}
	for range 20 {
		env.replicas = append(env.replicas, env.Start())
	}
	// A slow response ensures that every replica starts its registration before the first completes.
	env.Issuer.Intercept("/register", func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		<-time.After(time.Second)
		issuer.ServeHTTP(w, r)
	})
	actual, longest := env.callConcurrently(generateUsers("user", 20))
	for i, user := range generateUsers("user", 20) {
		env.replica(i).Connect(user)
	}
	t.Logf("20 replicas, a first call on each at once: %d registration, longest call %v", len(env.Issuer.Requests("/register")), longest)
	assertEqual(t, "calls", actual, outcomeCounts{"consent_required": 20})
	assertEqual(t, "registrations", len(env.Issuer.Requests("/register")), 1)
}
