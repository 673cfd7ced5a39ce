package identity

import (
	"crypto/ed25519"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

const (
	testIssuer   = "https://login.test"
	testAudience = "agent"
	fetchLatency = 100 * time.Millisecond
)

// A fakeKeyServer is a transport that serves a JWK set with one key.
type fakeKeyServer struct {
	key        atomic.Pointer[jose.JSONWebKey]
	hangs      atomic.Bool
	fetchCount atomic.Int32
}

func (s *fakeKeyServer) RoundTrip(r *http.Request) (*http.Response, error) {
	s.fetchCount.Add(1)
	if s.hangs.Load() {
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	time.Sleep(fetchLatency)
	recorder := httptest.NewRecorder()
	err := json.NewEncoder(recorder).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{*s.key.Load()}})
	return recorder.Result(), err
}

// rotateKey replaces the published key, and returns a long-lived JWT signed with the new one.
func (s *fakeKeyServer) rotateKey(t *testing.T) string {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	s.key.Store(&jose.JSONWebKey{Key: publicKey})
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.EdDSA, Key: privateKey}, nil)
	if err != nil {
		t.Fatal(err)
	}
	expiry := jwt.NewNumericDate(time.Now().Add(1000 * time.Hour))
	token, err := jwt.Signed(signer).Claims(jwt.Claims{Issuer: testIssuer, Audience: jwt.Audience{testAudience}, Expiry: expiry}).Serialize()
	if err != nil {
		t.Fatal(err)
	}
	return token
}

// runWithCachedKey calls test in a synctest bubble, after provider has verified token once.
func runWithCachedKey(t *testing.T, test func(t *testing.T, server *fakeKeyServer, provider *Provider, token string)) {
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(fetchTimeout) // until a background fetch has ended
		server := new(fakeKeyServer)
		provider := &Provider{Issuer: testIssuer, Keys: testIssuer + "/keys", HTTPClient: oauth.HTTPClient{Transport: server}}
		token := server.rotateKey(t)
		assertAcceptedAfter(t, provider, token, fetchLatency)
		test(t, server, provider, token)
	})
}

func assertAcceptedAfter(t *testing.T, provider *Provider, token string, expectedDelay time.Duration) {
	t.Helper()
	startedAt := time.Now()
	_, err := provider.verifyJWT(t.Context(), token, testAudience)
	if delay := time.Since(startedAt); err != nil || delay != expectedDelay {
		t.Errorf("error %v after %s, expected none after %s", err, delay, expectedDelay)
	}
}

func assertRejected(t *testing.T, provider *Provider, token string) {
	t.Helper()
	_, err := provider.verifyJWT(t.Context(), token, testAudience)
	if err == nil || errcode.HasReason(err, errcode.IssuerUnavailable) {
		t.Errorf("error %v, expected the JWT to be rejected", err)
	}
}

func TestWithdrawnKeyIsRejectedAfterIdlePeriod(t *testing.T) {
	runWithCachedKey(t, func(t *testing.T, server *fakeKeyServer, provider *Provider, token string) {
		server.rotateKey(t)
		time.Sleep(5 * time.Minute)
		assertRejected(t, provider, token)
	})
}

func TestOldFetchErrorDoesNotExtendKeySet(t *testing.T) {
	runWithCachedKey(t, func(t *testing.T, server *fakeKeyServer, provider *Provider, token string) {
		server.hangs.Store(true)
		time.Sleep(time.Hour)
		assertAcceptedAfter(t, provider, token, fetchTimeout)
		server.hangs.Store(false)
		server.rotateKey(t)
		time.Sleep(5 * time.Minute)
		assertRejected(t, provider, token)
	})
}

func TestCallersWaitOnceForHangingProvider(t *testing.T) {
	runWithCachedKey(t, func(t *testing.T, server *fakeKeyServer, provider *Provider, token string) {
		server.hangs.Store(true)
		time.Sleep(time.Hour)
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() { assertAcceptedAfter(t, provider, token, fetchTimeout) })
		}
		callers.Wait()
		if fetchCount := server.fetchCount.Load(); fetchCount != 2 {
			t.Errorf("%d fetches, expected 2", fetchCount)
		}
		for range 20 {
			time.Sleep(time.Minute)
			assertAcceptedAfter(t, provider, token, 0)
		}
	})
}

func TestKeySetIsRefreshedInBackgroundUnderSteadyTraffic(t *testing.T) {
	runWithCachedKey(t, func(t *testing.T, _ *fakeKeyServer, provider *Provider, token string) {
		for range 40 {
			time.Sleep(30 * time.Second)
			assertAcceptedAfter(t, provider, token, 0)
		}
	})
}

func TestUnknownKeyFetchesAreRateLimited(t *testing.T) {
	runWithCachedKey(t, func(t *testing.T, server *fakeKeyServer, provider *Provider, _ string) {
		assertAcceptedAfter(t, provider, server.rotateKey(t), fetchLatency)
		token := server.rotateKey(t)
		assertRejected(t, provider, token)
		time.Sleep(5 * time.Second)
		assertAcceptedAfter(t, provider, token, fetchLatency)
	})
}
