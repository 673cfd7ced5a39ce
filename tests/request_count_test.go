package tests

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestOversizedInitializeIsCountedOnce(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	oversized := strings.Replace(initializeRequest, `"test"`, `"`+strings.Repeat("x", 5*kib)+`"`, 1)
	assertEqual(t, "the reply", summarizeReply(s.Post("alice", oversized)), "413 too_large")
	assertEqual(t, "requests counted as too_large", s.SumMetric("requests_total", `outcome="too_large"`), 1)
	assertEqual(t, "counted requests", s.SumMetric("requests_total"), 1)
	assertEqual(t, "latency samples", s.SumMetric("added_latency_seconds_count"), 1)
}

func TestStreamClosedDuringTheHandshakeIsCountedAsAbandoned(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
	s.Connect("alice")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	f.Notes.Intercept(servers.MCPPath, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
		cancel()
		<-r.Context().Done()
	})
	_, err := s.Send(ctx, http.MethodGet, s.URL("/notes"), "", "X-End-User", "alice", "Mcp-Session-Id", session)
	assertEqual(t, "whether the request failed", err != nil, true)
	harness.WaitUntil(t, "both requests are counted", func() bool { return s.SumMetric("requests_total") == 2 })
	assertEqual(t, "abandoned requests", s.SumMetric("requests_total", `outcome="abandoned"`), 1)
}
