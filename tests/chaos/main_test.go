// Package chaos injects faults into three real sidecar processes and a real Vault, against an issuer
// that revokes a token family when a refresh token is reused. Each test logs its measurements. Tests
// that take minutes need the build tag chaos.
package chaos

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestMain(m *testing.M) { harness.Main(m) }

// A testEnvironment is a fleet of three replicas. The fleet fails the test if a refresh token was
// reused.
type testEnvironment struct {
	*harness.Fleet
	replicas []*harness.Sidecar
	// heldToken is the access token in the last reply that holdRotation held.
	heldToken string

	mu          sync.Mutex // guards the rest
	refreshes   []refreshRecord
	interceptor servers.Interceptor // if set, handles refreshes instead of the issuer
}

// A refreshRecord is a refresh that reached the issuer's address.
type refreshRecord struct {
	account   string
	arrivedAt time.Time
}

func newTestEnvironment(f *harness.Fleet, users ...string) *testEnvironment {
	env := &testEnvironment{Fleet: f, replicas: []*harness.Sidecar{f.Start(), f.Start(), f.Start()}}
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	f.Issuer.Intercept("/token", env.serveToken)
	f.T.Cleanup(env.logFirstStoreErrors)
	env.connectUsers(users)
	return env
}

// newEnvironmentWithExpiredTokens returns once every user is connected and has an expired access token.
func newEnvironmentWithExpiredTokens(t *testing.T, users ...string) *testEnvironment {
	const tokenTTL = time.Second
	f := harness.NewFleet(t)
	f.Issuer.SetOptions(servers.IssuerOptions{TokenTTL: tokenTTL})
	env := newTestEnvironment(f, users...)
	f.Issuer.SetOptions(servers.IssuerOptions{})
	<-time.After(tokenTTL)
	return env
}

func (env *testEnvironment) connectUsers(users []string) {
	for i, user := range users {
		env.replica(i).Connect(user)
	}
}

// logFirstStoreErrors logs each replica's first store errors, since the fleet logs only the end of a long log.
func (env *testEnvironment) logFirstStoreErrors() {
	if !env.T.Failed() {
		return
	}
	for _, replica := range env.replicas {
		if first := storeWarning.FindAllString(replica.Output(), 3); first != nil {
			env.T.Logf("the first store failures at %s:\n%s", replica.AgentAddress, strings.Join(first, "\n"))
		}
	}
}

var storeWarning = regexp.MustCompile(`\{"level":"warn".*"step":"store".*`)

func (env *testEnvironment) replica(index int) *harness.Sidecar {
	return env.replicas[index%len(env.replicas)]
}

func (env *testEnvironment) serveToken(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
	var interceptor servers.Interceptor
	if r.Form.Get("grant_type") == "refresh_token" {
		account := env.getRefreshAccount(r)
		env.mu.Lock()
		env.refreshes = append(env.refreshes, refreshRecord{account, time.Now()})
		interceptor = env.interceptor
		env.mu.Unlock()
	}
	if interceptor != nil {
		interceptor(w, r, issuer)
	} else {
		issuer.ServeHTTP(w, r)
	}
}

func (env *testEnvironment) interceptRefreshes(interceptor servers.Interceptor) {
	env.mu.Lock()
	defer env.mu.Unlock()
	env.interceptor = interceptor
}

// interceptRefreshesOf is interceptRefreshes for the given accounts only.
func (env *testEnvironment) interceptRefreshesOf(accounts []string, interceptor servers.Interceptor) {
	env.interceptRefreshes(func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		if slices.Contains(accounts, env.getRefreshAccount(r)) {
			interceptor(w, r, issuer)
		} else {
			issuer.ServeHTTP(w, r)
		}
	})
}

func (env *testEnvironment) getRefreshAccount(r *http.Request) string {
	return env.Issuer.LookupAccount(r.Form.Get("refresh_token"))
}

// refreshTimes returns when each refresh reached the issuer's address. If accounts are given, it
// returns only theirs.
func (env *testEnvironment) refreshTimes(accounts ...string) (times []time.Time) {
	env.mu.Lock()
	defer env.mu.Unlock()
	for _, refresh := range env.refreshes {
		if len(accounts) == 0 || slices.Contains(accounts, refresh.account) {
			times = append(times, refresh.arrivedAt)
		}
	}
	return times
}

// holdRotation starts a call for user that needs a refresh, and returns once the issuer has rotated
// the token. The issuer's response is delayed until finish, which returns the call's outcome.
func (env *testEnvironment) holdRotation(sidecar *harness.Sidecar, user string) (finish func() string) {
	rotated, release, outcomes := make(chan struct{}), make(chan struct{}), make(chan string, 1)
	env.interceptRefreshes(func(w http.ResponseWriter, r *http.Request, issuer http.Handler) {
		env.interceptRefreshes(nil)
		servers.EditJSON(func(reply servers.Document) {
			env.heldToken, _ = reply["access_token"].(string)
			close(rotated)
			select {
			case <-release:
			case <-env.T.Context().Done():
			}
		})(w, r, issuer)
	})
	env.Issuer.InvalidateAccessTokens()
	go func() { outcomes <- callWhoami(sidecar, user) }()
	harness.Receive(env.T, rotated, "the rotation")
	return func() string {
		close(release)
		return harness.Receive(env.T, outcomes, "the call to end")
	}
}

const outcomeOK = "ok"

// callWhoami returns outcomeOK if the server identified the caller as user, and otherwise the error.
func callWhoami(sidecar *harness.Sidecar, user string) string {
	reply, err := sidecar.TryDo(http.MethodPost, sidecar.URL("/notes"), harness.FormatToolCall("whoami"), "X-End-User", user)
	if err != nil {
		return err.Error()
	}
	if strings.Contains(reply.Body, fmt.Sprintf(`"text":%q`, user)) {
		return outcomeOK
	}
	return cmp.Or(reply.Reason(), reply.Body)
}

// outcomeCounts counts calls by outcome.
type outcomeCounts map[string]int

// callConcurrently makes one concurrent call for each entry of users, round-robin over the replicas.
// It also returns the longest duration of a call.
func (env *testEnvironment) callConcurrently(users []string) (counts outcomeCounts, longest time.Duration) {
	var mu sync.Mutex
	var calls sync.WaitGroup
	counts = outcomeCounts{}
	for i, user := range users {
		calls.Go(func() {
			startTime := time.Now()
			outcome := callWhoami(env.replica(i), user)
			mu.Lock()
			defer mu.Unlock()
			counts[outcome]++
			longest = max(longest, time.Since(startTime).Round(time.Millisecond))
		})
	}
	calls.Wait()
	return counts, longest
}

// assertOnAllReplicas calls for user on every replica, and asserts that each call has the expected outcome.
func (env *testEnvironment) assertOnAllReplicas(user, expected string) {
	env.T.Helper()
	actual, _ := env.callConcurrently(env.repeatForEachReplica([]string{user}))
	assertEqual(env.T, user+"'s calls", actual, outcomeCounts{expected: len(env.replicas)})
}

// assertNoGrantLost asserts that the stored refresh token of each user still works.
func (env *testEnvironment) assertNoGrantLost(users []string) {
	env.T.Helper()
	env.interceptRefreshes(nil)
	env.Issuer.InvalidateAccessTokens()
	actual, _ := env.callConcurrently(users)
	assertEqual(env.T, "calls that use the stored refresh tokens", actual, outcomeCounts{outcomeOK: len(users)})
	assertEqual(env.T, "grants_lost_total", env.sumMetric("grants_lost_total"), 0)
}

// repeatForEachReplica repeats each user so that round-robin calls reach every replica for that user.
func (env *testEnvironment) repeatForEachReplica(users []string) (repeated []string) {
	for _, user := range users {
		repeated = append(repeated, slices.Repeat([]string{user}, len(env.replicas))...)
	}
	return repeated
}

func (env *testEnvironment) sumMetric(name string) (sum int) {
	for _, replica := range env.replicas {
		sum += int(replica.SumMetric(name))
	}
	return sum
}

func generateUsers(prefix string, n int) (users []string) {
	for i := range n {
		users = append(users, fmt.Sprint(prefix, i))
	}
	return users
}

// repeatFor calls action immediately and then every interval, until duration has elapsed.
func repeatFor(duration, interval time.Duration, action func(index int)) {
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for index, end := 0, time.Now().Add(duration); time.Now().Before(end); index++ {
		action(index)
		<-tick.C
	}
}

func roundedSince(startTime time.Time) time.Duration {
	return time.Since(startTime).Round(time.Millisecond)
}

// assertEqual compares two values by their fmt.Sprint output.
func assertEqual[T any](t testing.TB, description string, actual, expected T) {
	t.Helper()
	if fmt.Sprint(actual) != fmt.Sprint(expected) {
		t.Errorf("%s = %v, expected %v", description, actual, expected)
	}
}

func assertAtMost[T cmp.Ordered](t testing.TB, description string, actual, maximum T) {
	t.Helper()
	if actual > maximum {
		t.Errorf("%s = %v, expected at most %v", description, actual, maximum)
	}
}
