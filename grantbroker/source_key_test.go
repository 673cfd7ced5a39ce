package grantbroker_test

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/memstore"
)

// A failingReadStore fails its next failureCount reads.
type failingReadStore struct {
	grantbroker.Store
	failureCount atomic.Int32
}

func (s *failingReadStore) Get(ctx context.Context, key string) ([]byte, int, error) {
	remaining := s.failureCount.Add(-1)
	if remaining >= 0 {
		return nil, 0, errors.New("the read failed")
	}
	return s.Store.Get(ctx, key)
}

func TestRejectedUserKeySurvivesFailedReads(t *testing.T) {
	for name, c := range map[string]struct {
		newKey       string
		failureCount int32
		expected     string
	}{
		"a newer key is cached, and the store is down": {"new", 100, "Bearer new"},
		"the key is unchanged, and one read fails":     {"", 1, string(grantbroker.ConsentRequired)},
	} {
		t.Run(name, func(t *testing.T) {
			store := &failingReadStore{Store: memstore.New()}
			broker := grantbroker.New(store, grantbroker.Options{})
			defer broker.Close()
			upstream, err := broker.Upstream(grantbroker.UpstreamConfig{Name: "notes", URL: serverURL, Grant: grantbroker.UserKey})
			if err != nil {
				t.Fatal(err)
			}
			saveErr := upstream.SaveKey(t.Context(), "alice", "old")
			call, err := upstream.Call(t.Context(), grantbroker.Caller{User: "alice"})
			if err != nil || saveErr != nil {
				t.Fatal(err, saveErr)
			}
			req := &http.Request{Header: http.Header{}}
			err = call.Authorize(req)
			if c.newKey != "" {
				err = errors.Join(err, upstream.SaveKey(t.Context(), "alice", c.newKey))
			}
			store.failureCount.Store(c.failureCount)
			err = errors.Join(err, call.Unauthorized(t.Context(), nil), call.Authorize(req))
			actual := req.Header.Get("Authorization")
			if err != nil {
				actual = string(grantbroker.AsError(err).Reason)
			}
			if actual != c.expected {
				t.Errorf("result = %q, expected %q", actual, c.expected)
			}
		})
	}
}
