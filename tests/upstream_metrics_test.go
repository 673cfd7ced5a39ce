package tests

import (
	"net/http"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestUpstreamResponsesAreCountedByStatusClass(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	s.Connect("alice")
	assertResponseCounts := func(description string, expected [4]float64) {
		t.Helper()
		var actual [4]float64
		for index, class := range []string{"2xx", "3xx", "4xx", "5xx"} {
			actual[index] = s.SumMetric("upstream_responses_total", `upstream="notes"`, `code="`+class+`"`)
		}
		assertEqual(t, "responses after "+description, actual, expected)
		assertEqual(t, "duration samples after "+description, s.SumMetric("upstream_request_duration_seconds_count"), s.SumMetric("upstream_responses_total"))
	}
	toolCall := harness.FormatToolCall("whoami")
	assertResponseCounts("a consent", [4]float64{})

	f.Issuer.InvalidateAccessTokens()
	s.Post("alice", toolCall)
	assertResponseCounts("a 401 and its retry", [4]float64{1, 0, 1, 0})

	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusTemporaryRedirect, "", "Location", "/moved"))
	s.Post("alice", toolCall)
	assertResponseCounts("a redirect", [4]float64{1, 1, 1, 0})

	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusInternalServerError, ""))
	s.Post("alice", toolCall)
	s.Post("alice", initializeRequest)
	assertResponseCounts("a failed call and a failed handshake", [4]float64{1, 1, 1, 2})

	unavailableCount := s.SumMetric("requests_total", `outcome="upstream_unavailable"`)
	f.Notes.Intercept(servers.MCPPath, func(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) })
	s.Post("alice", toolCall)
	s.Post("alice", initializeRequest)
	assertResponseCounts("two requests with no response", [4]float64{1, 1, 1, 2})
	assertEqual(t, "requests counted as upstream_unavailable", s.SumMetric("requests_total", `outcome="upstream_unavailable"`)-unavailableCount, 2)

	s.Reload()
	assertResponseCounts("a reload", [4]float64{1, 1, 1, 2})
}

func TestCounterStartTimeChangesOnlyWhenTheCountersRestart(t *testing.T) {
	f := newFleet(t)
	notes := f.Upstreams
	both := notes + "upstream spare " + f.Notes.Endpoint() + "/spare\n"
	f.Upstreams = both
	s := f.Start()
	getStartTime := func(upstream string) float64 {
		return s.SumMetric("counters_start_time_seconds", `upstream="`+upstream+`"`)
	}
	notesStartTime, spareStartTime := getStartTime("notes"), getStartTime("spare")
	assertEqual(t, "whether the start time is set", notesStartTime > 0, true)

	f.Upstreams = notes
	s.Reload()
	f.Upstreams = both
	s.Reload()
	assertEqual(t, "the start time of a retained upstream", getStartTime("notes"), notesStartTime)
	assertEqual(t, "whether a restored upstream has a later start time", getStartTime("spare") > spareStartTime, true)
}
