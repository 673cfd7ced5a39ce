package grantbroker_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

func TestStaleReadErrorIsClassified(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		r.mustConnect("alice")
		time.Sleep(time.Minute)
		env.withLock(env.issuer.invalidateAccessTokens)
		r.assertCall("alice", noError)
		time.Sleep(2 * time.Second)
		env.setFaultSelector(selectFaultIf((*simulatedRequest).isGrantRequest, fault{readLag: 30 * time.Second}))
		env.withLock(env.issuer.invalidateAccessTokens)
		err := r.sendCall("alice").err
		if classified, ok := errors.AsType[*grantbroker.Error](err); !ok || classified.Reason != grantbroker.StoreUnavailable {
			t.Errorf("the call ended with %#v, expected a store_unavailable Error", err)
		}
	})
}

func TestSlowAcceptedCallClearsTheRejection(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		r.mustConnect("alice")
		isRejected := func() bool {
			connections, err := grantbroker.ListConnections(t.Context(), []*grantbroker.Upstream{r.Upstream}, "alice")
			return err != nil || connections[0].Problem != nil
		}
		env.withLock(func() { env.issuer.rejectsUser = func(string) bool { return true } })
		r.assertCall("alice", grantbroker.TokenRejected)
		assertEqual(t, "rejected", isRejected(), true)

		call, err := r.Call(t.Context(), grantbroker.Caller{User: "alice"})
		if err != nil || call.Authorize(&http.Request{URL: r.URL(), Header: http.Header{}}) != nil {
			t.Fatal("the call was not authorized:", err)
		}
		time.Sleep(25 * time.Second)
		call.Accepted(nil)
		time.Sleep(time.Second)
		assertEqual(t, "rejected after an accepted call", isRejected(), false)
	})
}

// identityProviderTransport serves idp.test, which answers every token request with a 429.
type identityProviderTransport struct{ next http.RoundTripper }

func (t identityProviderTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Host != "idp.test" {
		return t.next.RoundTrip(req)
	}
	recorder := httptest.NewRecorder()
	if req.Method == http.MethodPost {
		recorder.Header().Set("Retry-After", "600")
		recorder.WriteHeader(http.StatusTooManyRequests)
	}
	fmt.Fprint(recorder, `{"issuer":"https://idp.test","token_endpoint":"https://idp.test/token"}`)
	return recorder.Result(), nil
}

// callAutomaticUpstream calls a second upstream of r, which has the same issuer.
func callAutomaticUpstream(t *testing.T, r *replica, cfg grantbroker.UpstreamConfig) grantbroker.Reason {
	t.Helper()
	cfg.Name, cfg.URL, cfg.Issuer, cfg.ClientID = "automatic", serverURL, "https://login.test", "ours"
	cfg.WrapTransport = func(http.RoundTripper) http.RoundTripper { return identityProviderTransport{issuerTransport{r}} }
	upstream, err := r.broker.Upstream(cfg)
	if err != nil {
		t.Fatal(err)
	}
	_, err = upstream.Call(t.Context(), grantbroker.Caller{User: "bob", Subject: "jwt"})
	if err == nil {
		return noError
	}
	return grantbroker.AsError(err).Reason
}

func TestIdentityProviderRateLimitDoesNotDelayTheIssuer(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r := env.startReplica()
		r.mustConnect("alice")
		reason := callAutomaticUpstream(t, r, grantbroker.UpstreamConfig{Grant: "id_jag", IDPIssuer: "https://idp.test", IDPClientID: "agent"})
		assertEqual(t, "the call that needs the identity provider", reason, grantbroker.IssuerUnavailable)
		env.withLock(env.issuer.invalidateAccessTokens)
		r.assertCall("alice", noError)
	})
}

func TestUnreadableAssertionDoesNotResetTheIssuerBackoff(t *testing.T) {
	runInEnvironment(t, func(t *testing.T, env *testEnvironment) {
		r, users, firstUsers := env.startReplica(), generateUsers(10), generateFaultyUsers(5)
		r.mustConnect(append(users, firstUsers...)...)
		env.withLock(env.issuer.invalidateAccessTokens)
		env.setFaultSelector(selectFaultIf(matchOperation(opRefresh), fault{replyDelay: time.Second, reply: newRetryAfterReply(http.StatusServiceUnavailable, 1)}))
		assertEqual(t, "the calls that open the breaker", callConcurrently(firstUsers, r), reasonCounts{grantbroker.IssuerUnavailable: 5})
		reason := callAutomaticUpstream(t, r, grantbroker.UpstreamConfig{Grant: "jwt_bearer", GrantFile: "testdata/missing"})
		assertEqual(t, "the call with no assertion", reason, grantbroker.Misconfigured)

		done := make(chan reasonCounts)
		go func() { done <- callConcurrently(users, r) }()
		time.Sleep(500 * time.Millisecond)
		assertEqual(t, "concurrent requests to the failing issuer", env.countRefreshes()-5, 1)
		<-done
	})
}
