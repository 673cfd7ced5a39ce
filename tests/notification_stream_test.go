package tests

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const (
	toolsChanged   = "notifications/tools/list_changed"
	acknowledged   = "notifications/subscriptions/acknowledged"
	subscriptionID = `"io.modelcontextprotocol/subscriptionId":"r"`
)

// formatStatelessRequest returns the body and headers of a 2026-07-28 request. params are further members, each with a comma.
func formatStatelessRequest(method, params string) (body string, header []string) {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":"r","method":%q,"params":{%s"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28",`+
			`"io.modelcontextprotocol/clientInfo":{"name":"test","version":"7"},"io.modelcontextprotocol/clientCapabilities":{}}}}`, method, params),
		[]string{"Mcp-Protocol-Version", "2026-07-28", "Mcp-Method", method}
}

func postStateless(s *harness.Sidecar, user, method string) harness.Reply {
	body, header := formatStatelessRequest(method, "")
	return s.Post(user, body, header...)
}

// openEventStream returns the data of each event. The last value is "EOF", or the read error.
func openEventStream(t *testing.T, s *harness.Sidecar, user, method, body string, header ...string) <-chan string {
	t.Helper()
	resp := harness.Must(s.Send(t.Context(), method, s.URL("/notes"), body, append(header, "X-End-User", user)...))(t)
	assertEqual(t, "the stream's type", resp.Header.Get("Content-Type"), "text/event-stream")
	events := make(chan string, 100)
	go func() {
		defer resp.Body.Close()
		lines := bufio.NewReader(resp.Body)
		for {
			line, err := lines.ReadString('\n')
			if err != nil {
				events <- err.Error()
				return
			}
			if data, ok := strings.CutPrefix(line, "data: "); ok {
				events <- data
			}
		}
	}()
	return events
}

func openListenStream(t *testing.T, s *harness.Sidecar, user string) <-chan string {
	t.Helper()
	body, header := formatStatelessRequest("subscriptions/listen", `"notifications":{"toolsListChanged":true},`)
	events := openEventStream(t, s, user, http.MethodPost, body, header...)
	assertContains(t, "the first event", harness.Receive(t, events, "the acknowledgement"), acknowledged, subscriptionID, `"toolsListChanged":true`)
	return events
}

// assertPromptEvent expects the next event within 5 s.
func assertPromptEvent(t *testing.T, events <-chan string, parts ...string) {
	t.Helper()
	startedAt := time.Now()
	assertContains(t, "the next event", harness.Receive(t, events, parts[0]), parts...)
	if delay := time.Since(startedAt); delay > 5*time.Second {
		t.Errorf("%s came after %s, expected at most 5s", parts[0], delay)
	}
}

func TestListenStreamFollowsConsentOnAnotherReplica(t *testing.T) {
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	a, b := f.Start(), f.Start()
	a.RemoveFromIngress()
	events, otherUserEvents := openListenStream(t, a, "alice"), openListenStream(t, a, "bob")

	b.Connect("alice")
	assertPromptEvent(t, events, toolsChanged, subscriptionID)
	harness.WaitUntil(t, "the subscription at the server", func() bool {
		request := last(f.Notes.Requests(servers.MCPPath))
		return request.RPCName() == "subscriptions/listen" && request.Status == http.StatusOK
	})
	f.Notes.SDK.RemoveTools("wait")
	assertPromptEvent(t, events, toolsChanged, subscriptionID) // and no second acknowledgement
	b.Disconnect("alice")
	assertPromptEvent(t, events, toolsChanged, subscriptionID)
	assertEqual(t, "another user's events", len(otherUserEvents), 0)

	b.Connect("carol")
	relayedEvents := openListenStream(t, a, "carol")
	a.Terminate()
	for _, stream := range []<-chan string{events, relayedEvents} {
		assertPromptEvent(t, stream, `"id":"r"`, `"resultType":"complete"`)
		assertPromptEvent(t, stream, "EOF")
	}
	harness.Receive(t, a.Exited, "the sidecar to exit")
}

func TestGetStreamFollowsConsentOnAnotherReplica(t *testing.T) {
	f := newFleet(t)
	a, b := f.Start(), f.Start()
	a.RemoveFromIngress()
	b.Connect("alice")
	session := []string{"Mcp-Session-Id", a.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")}
	events := openEventStream(t, a, "alice", http.MethodGet, "", session...)
	for range 2 {
		b.Disconnect("alice")
		assertPromptEvent(t, events, toolsChanged)
		assertContains(t, "the tools", a.Post("alice", formatRequest("tools/list"), session...).Body, "connect_notes")
		b.Connect("alice")
		assertPromptEvent(t, events, toolsChanged)
		assertContains(t, "the tools", a.Post("alice", formatRequest("tools/list"), session...).Body, "whoami")
	}
}

func TestIdleCallStreamEndsAfterDisconnectOnAnotherReplica(t *testing.T) {
	f := newFleet(t)
	a, b := f.Start(), f.Start()
	a.Connect("alice")
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", "text/event-stream")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	events := openEventStream(t, a, "alice", http.MethodPost, harness.FormatToolCall("wait"))
	b.Disconnect("alice")
	assertPromptEvent(t, events, io.EOF.Error())
}

func TestWaitingStreamsShareTheirProbes(t *testing.T) {
	const streamCount, probeCount = 40, 3
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	s.Connect("alice")
	probeTimes := make(chan time.Time, 1000)
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		if r.Header.Get("Mcp-Method") == "tools/list" {
			probeTimes <- time.Now()
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	var streams []<-chan string
	for range streamCount {
		streams = append(streams, openListenStream(t, s, "alice"))
	}
	firstProbeAt := harness.Receive(t, probeTimes, "the first probe")
	for range probeCount - 2 {
		harness.Receive(t, probeTimes, "a probe")
	}
	if duration := harness.Receive(t, probeTimes, "the last probe").Sub(firstProbeAt); duration < 2*time.Second {
		t.Errorf("%d streams sent %d probes in %s, expected at least 2s", streamCount, probeCount, duration)
	}

	f.Notes.Intercept(servers.MCPPath, nil)
	for _, events := range streams {
		assertContains(t, "the event after the outage", harness.Receive(t, events, toolsChanged), toolsChanged)
	}
}

func TestFailedListIsAnnouncedOnAHealthyStream(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	session := []string{"Mcp-Session-Id", s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")}
	events := openEventStream(t, s, "alice", http.MethodGet, "", session...)
	var once sync.Once
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		once.Do(func() {
			next = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
		})
		next.ServeHTTP(w, r)
	})
	assertContains(t, "the tools", s.Post("alice", formatRequest("tools/list"), session...).Body, "connect_notes", "answered 502")
	assertContains(t, "the event", harness.Receive(t, events, toolsChanged), toolsChanged)
}

func TestDisconnectedUsersSessionIsNotSubscribedAgain(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	s.Connect("alice")
	events := openEventStream(t, s, "alice", http.MethodGet, "", "Mcp-Session-Id", s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id"))
	s.Disconnect("alice")
	assertPromptEvent(t, events, "list_changed")
	s.Connect("alice")
	assertPromptEvent(t, events, "list_changed")
	for _, request := range f.Notes.Requests(servers.MCPPath) {
		assertEqual(t, "a GET in the session has no token", request.Method == http.MethodGet && request.Header.Get("Authorization") == "", false)
	}
}
