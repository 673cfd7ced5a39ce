package grantbroker_test

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

// A testEnvironment runs real brokers against a model store, issuer and server, on
// synctest's clock. It opens no socket.
type testEnvironment struct {
	t         *testing.T
	startedAt time.Time

	// mu guards the fields below and each replica's killed and pausedUntil. It is held while a hook runs.
	mu       sync.Mutex
	store    modelStore
	issuer   modelIssuer
	replicas []*replica
	// selectFault returns the fault for a request to the store or the issuer.
	selectFault func(*simulatedRequest) fault
	// onRequestEnd is called when such a request returns to its replica.
	onRequestEnd func(*simulatedRequest)
}

// runInEnvironment runs test in a new environment, which has no faults until test sets some.
func runInEnvironment(t *testing.T, test func(*testing.T, *testEnvironment)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		env := &testEnvironment{t: t, startedAt: time.Now(), store: newModelStore(), selectFault: selectNoFault, onRequestEnd: func(*simulatedRequest) {},
			issuer: modelIssuer{url: defaultIssuerURL, unknownPathStatus: http.StatusNotFound, tokenTTL: time.Hour}}
		defer env.close()
		test(t, env)
	})
}

// skipIfShort is for a scenario with so many calls that the race detector would take minutes.
func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("a large scenario")
	}
}

func (env *testEnvironment) close() {
	for _, r := range env.readWithLock(func() []*replica { return slices.Clone(env.replicas) }) {
		r.broker.Close()
	}
	time.Sleep(time.Minute) // for requests that are still in progress
}

func (env *testEnvironment) withLock(change func()) {
	env.mu.Lock()
	defer env.mu.Unlock()
	change()
}

func (env *testEnvironment) readWithLock[T any](read func() T) T {
	env.mu.Lock()
	defer env.mu.Unlock()
	return read()
}

func (env *testEnvironment) setFaultSelector(selectFault func(*simulatedRequest) fault) {
	env.withLock(func() { env.selectFault = selectFault })
}

// A replica is one process.
type replica struct {
	*grantbroker.Upstream
	env    *testEnvironment
	id     int
	broker *grantbroker.Broker

	killed      bool
	pausedUntil time.Time
}

func (env *testEnvironment) startReplica() *replica {
	return env.startReplicaWithOptions(grantbroker.Options{})
}

func (env *testEnvironment) startReplicaWithOptions(options grantbroker.Options) *replica {
	r := &replica{env: env}
	r.broker = grantbroker.New(storeClient{r}, options)
	var err error
	r.Upstream, err = r.broker.Upstream(grantbroker.UpstreamConfig{
		Name: "notes", URL: serverURL, RedirectURI: "https://agent.test/callback/notes",
		WrapTransport: func(http.RoundTripper) http.RoundTripper { return issuerTransport{r} },
	})
	if err != nil {
		panic(err)
	}
	env.withLock(func() { r.id, env.replicas = len(env.replicas), append(env.replicas, r) })
	return r
}

// startFleet returns three replicas, which have each served a call for every one of users.
func (env *testEnvironment) startFleet(users []string) []*replica {
	replicas := []*replica{env.startReplica(), env.startReplica(), env.startReplica()}
	replicas[0].mustConnect(users...)
	for _, r := range replicas {
		assertEqual(env.t, "reasons of the first calls", callConcurrently(users, r), reasonCounts{noError: len(users)})
	}
	return replicas
}

func (env *testEnvironment) startFleetWithExpiredTokens(users []string) []*replica {
	replicas := env.startFleet(users)
	synctest.Sleep(env.issuer.tokenTTL)
	return replicas
}

// kill makes all further requests of the replica fail. Those already sent are still delivered.
func (r *replica) kill() { r.env.withLock(func() { r.killed = true }) }

// connectUser completes a consent for user.
func (r *replica) connectUser(user string) error {
	flow, err := r.BeginConsent(context.Background(), grantbroker.ConsentRequest{User: user})
	if err == nil {
		_, err = r.FinishConsent(user, url.Values{"state": {flow.State}, "code": {user}})
	}
	return err
}

func (r *replica) mustConnect(users ...string) {
	r.env.t.Helper()
	for _, user := range users {
		if err := r.connectUser(user); err != nil {
			r.env.t.Fatalf("connecting %s: %v", user, err)
		}
	}
}

// A callResult is the result of sendCall.
type callResult struct {
	call          *grantbroker.Call
	sentTokens    []token       // omits requests that had no token
	brokerLatency time.Duration // excludes the server's latency
	reason        grantbroker.Reason
	err           error
}

const noError grantbroker.Reason = ""

// sendCall runs the proxy's loop: authorize, send, and report each 401 to the broker.
func (r *replica) sendCall(user string) callResult {
	const serverLatency = 30 * time.Millisecond
	ctx, env, startedAt := context.Background(), r.env, time.Now()
	call, err := r.Call(ctx, grantbroker.Caller{User: user})
	result := callResult{call: call}
	var serverTime time.Duration
	for err == nil {
		req := &http.Request{Method: http.MethodPost, URL: r.URL(), Header: http.Header{}}
		err = call.Authorize(req)
		if err != nil {
			break
		}
		sent, hasToken := parseToken(req.Header.Get("Authorization"))
		if hasToken {
			result.sentTokens = append(result.sentTokens, sent)
		}
		time.Sleep(serverLatency)
		serverTime += serverLatency
		if hasToken && env.readWithLock(func() bool { return env.issuer.acceptsToken(sent) }) {
			call.Accepted(nil)
			break
		}
		err = call.Unauthorized(ctx, newChallengeHeader())
	}
	result.brokerLatency, result.err = time.Since(startedAt)-serverTime, err
	if err != nil {
		result.reason = grantbroker.AsError(err).Reason
	}
	return result
}

// assertCall sends a call and checks its reason, then waits until its background work blocks.
func (r *replica) assertCall(user string, expected grantbroker.Reason) callResult {
	r.env.t.Helper()
	result := r.sendCall(user)
	if result.reason != expected {
		r.env.t.Errorf("at %v, %s's call on replica %d returned %v, expected reason %q", time.Since(r.env.startedAt), user, r.id, result.err, expected)
	}
	synctest.Wait()
	return result
}

// sumMetric sums the series of mcp_sidecar_<name> that have all of labelValues.
func (r *replica) sumMetric(name string, labelValues ...string) (sum int) {
	r.env.t.Helper()
	registry, found := prometheus.NewRegistry(), false
	registry.MustRegister(r.broker.Collectors()...)
	families, _ := registry.Gather() // a missing metric is reported below
	for _, family := range families {
		for _, series := range family.GetMetric() {
			missing := slices.Clone(labelValues)
			for _, label := range series.GetLabel() {
				missing = slices.DeleteFunc(missing, func(value string) bool { return value == label.GetValue() })
			}
			if family.GetName() == "mcp_sidecar_"+name && len(missing) == 0 {
				sum, found = sum+int(series.GetCounter().GetValue()+series.GetGauge().GetValue()), true
			}
		}
	}
	if !found {
		r.env.t.Fatalf("there is no metric %s{%s}", name, strings.Join(labelValues, ","))
	}
	return sum
}

// generateUsers returns count user names.
func generateUsers(count int) (users []string) {
	for i := range count {
		users = append(users, fmt.Sprint("user", i))
	}
	return users
}

// callConcurrently sends one call for each of users, spread over replicas, and counts the results by reason.
func callConcurrently(users []string, replicas ...*replica) reasonCounts {
	var calls sync.WaitGroup
	env, counts := replicas[0].env, reasonCounts{}
	for i, user := range users {
		calls.Go(func() {
			result := replicas[i%len(replicas)].sendCall(user)
			env.withLock(func() { counts[result.reason]++ })
		})
	}
	calls.Wait()
	return counts
}

// runTraffic is callConcurrently, but repeats each call a second after it ends, for duration.
func runTraffic(users []string, duration time.Duration, replicas ...*replica) reasonCounts {
	var callers sync.WaitGroup
	env, counts, end := replicas[0].env, reasonCounts{}, time.Now().Add(duration)
	for i, user := range users {
		callers.Go(func() {
			for callCount := 0; time.Now().Before(end); callCount++ {
				result := replicas[(i+callCount)%len(replicas)].sendCall(user)
				env.withLock(func() { counts[result.reason]++ })
				time.Sleep(min(time.Second, time.Until(end)))
			}
		})
	}
	callers.Wait()
	return counts
}

type reasonCounts map[grantbroker.Reason]int

func (counts reasonCounts) countFailures() (failureCount int) {
	for _, count := range counts {
		failureCount += count
	}
	return failureCount - counts[noError]
}

// assertEqual compares actual and expected as formatted by fmt.Sprint.
func assertEqual[T any](t *testing.T, label string, actual, expected T) {
	t.Helper()
	if fmt.Sprint(actual) != fmt.Sprint(expected) {
		t.Errorf("%s = %v, expected %v", label, actual, expected)
	}
}

func assertBetween[T cmp.Ordered](t *testing.T, label string, actual, minimum, maximum T) {
	t.Helper()
	if actual < minimum || actual > maximum {
		t.Errorf("%s = %v, expected %v to %v", label, actual, minimum, maximum)
	}
}
