package tests

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

type auditLine struct {
	Logger, Msg, User, Upstream, Method, Tool, Outcome, Ambiguity string
	Status                                                        int
	Duration                                                      float64
	TraceID                                                       string `json:"trace_id"`
}

// waitForAuditLines returns the lines of event, once there are at least minCount.
func waitForAuditLines(t *testing.T, s *harness.Sidecar, event string, minCount int) (lines []auditLine) {
	t.Helper()
	harness.WaitUntil(t, fmt.Sprint(minCount, " audit lines of ", event), func() bool {
		lines = nil
		for line := range strings.Lines(s.Output()) {
			if strings.Contains(line, `"mcp_sidecar.audit","msg":"`+event+`"`) && strings.HasSuffix(line, "\n") {
				lines = append(lines, parseJSON[auditLine](t, line))
			}
		}
		return len(lines) >= minCount
	})
	return lines
}

func TestToolPolicyWithAnSDKClient(t *testing.T) {
	for name, options := range map[string]servers.MCPOptions{"sessions": {}, "stateless": {Stateless: true}} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			f.Notes.SetOptions(options)
			f.Configure("allow_tools who* write_*\ndeny_tools write_note")
			s := f.Start()
			beforeConsent := s.NewAgent("alice")
			assertContains(t, "the connect tool's result", beforeConsent.Call("connect_notes").Text, "/connect/notes")
			s.Connect("alice")
			for _, alice := range []*harness.Agent{beforeConsent, s.NewAgent("alice")} {
				assertEqual(t, "tools", strings.Join(harness.Must(alice.ListToolNames(t.Context()))(t), " "), "whoami")
				alice.AssertError("write_note", "denied", `"write_note"`)
				alice.AssertError("wait", "denied")
				alice.AssertAccount("alice")
			}
			for _, request := range f.Notes.Requests("/") {
				assertNotContains(t, "a request to the server", request.RPCName(), "write_note", "wait")
			}
			refusal := waitForAuditLines(t, s, "refusal", 4)
			assertContains(t, "the refusals", fmt.Sprint(refusal), "alice notes tools/call write_note denied", "alice notes tools/call wait denied")
			assertEqual(t, "counted", s.SumMetric("requests_total", `outcome="denied"`), 4)
		})
	}
}

func TestAmbiguousRequestReachesNoServer(t *testing.T) {
	f := newFleet(t)
	f.Configure("deny_tools write_note")
	s := f.Start()
	s.Connect("alice")
	requestCount, allowed, denied := len(f.Notes.Requests("/")), harness.FormatToolCall("whoami"), harness.FormatToolCall("write_note")
	const prefix = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":`
	for name, c := range map[string]struct {
		body           string
		header         []string
		expectedStatus int
	}{
		"a repeated name":           {prefix + `{"name":"write_note","name":"whoami"}}`, nil, http.StatusOK},
		"another case":              {prefix + `{"name":"whoami","Name":"write_note"}}`, nil, http.StatusOK},
		"a name after 4 MiB":        {prefix + `{"arguments":{"text":"` + strings.Repeat("x", 4<<20) + `"},"name":"write_note"}}`, nil, http.StatusOK},
		"trailing data":             {allowed + denied, nil, http.StatusOK},
		"a batch":                   {"[" + allowed + "," + denied + "]", nil, http.StatusOK},
		"a notification":            {`{"jsonrpc":"2.0","method":"tools/call","params":{"name":"write_note"}}`, nil, http.StatusForbidden},
		"a header that differs":     {allowed, []string{"Mcp-Name", "write_note"}, http.StatusOK},
		"a content encoding":        {"\x1f\x8b", []string{"Content-Encoding", "gzip"}, http.StatusForbidden},
		"a list under another case": {formatRequest("Tools/List"), nil, http.StatusForbidden},
	} {
		reply := s.Post("alice", c.body, c.header...)
		assertEqual(t, name, fmt.Sprint(reply.Status, " ", reply.Reason()), fmt.Sprint(c.expectedStatus, " denied"))
	}
	assertEqual(t, "a DELETE with a body", s.Do(http.MethodDelete, s.URL("/notes"), denied, "X-End-User", "alice").Reason(), "denied")
	assertEqual(t, "requests that reached the server", len(f.Notes.Requests("/"))-requestCount, 0)
}

func TestDeniedToolsLeaveEveryFormOfList(t *testing.T) {
	const (
		list     = `{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"write_note"},` + "\n" + `{"name":"whoami"}],"nextCursor":"page-2"}}`
		progress = "data: " + `{"jsonrpc":"2.0","method":"notifications/progress","params":{"progress":1}}` + "\n\n"
	)
	event := "id: event-7\r\ndata: " + strings.ReplaceAll(list, "\n", "\r\ndata: ") + "\r\n\r\n"
	large := strings.Replace(list, `{"name":"whoami"}`, `{"name":"whoami","description":"`+strings.Repeat("x", 2<<20)+`"}`, 1)
	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	harness.Must(compressor.Write([]byte(list)))(t)
	compressor.Close()
	jsonHeader, streamHeader := []string{"Content-Type", "application/json"}, []string{"Content-Type", "text/event-stream"}
	filtered, failed := []string{`"tools":[{"name":"whoami"`, `"nextCursor":"page-2"`}, []string{`"error":{"code":-31000`, "cannot be removed"}

	f := newFleet(t)
	f.Configure("deny_tools write_*")
	s := f.Start()
	s.Connect("alice")
	for name, c := range map[string]struct {
		body     string
		header   []string
		expected []string
	}{
		"JSON":                         {list, jsonHeader, filtered},
		"a batch":                      {"[" + list + "]", jsonHeader, filtered},
		"2 MiB of JSON":                {large, jsonHeader, filtered},
		"gzip":                         {compressed.String(), append(jsonHeader, "Content-Encoding", "gzip"), filtered},
		"after a notification":         {progress + event, streamHeader, append(filtered, "notifications/progress", "id: event-7")},
		"an event of 2 MiB":            {"data: " + strings.ReplaceAll(large, "\n", "") + "\n\n", streamHeader, filtered},
		"an event with no blank line":  {strings.TrimSpace(event), streamHeader, filtered},
		"malformed JSON":               {list + ",", jsonHeader, failed},
		"a malformed event":            {strings.Replace(event, `"page-2"`, "NaN", 1), streamHeader, failed},
		"JSON labelled as a stream":    {list, streamHeader, failed},
		"a stream labelled as text":    {event, []string{"Content-Type", "text/plain"}, failed},
		"a stream in an unknown codec": {event, append(streamHeader, "Content-Encoding", "lz4"), failed},
	} {
		f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, c.body, c.header...))
		for _, user := range []string{"alice", "a user with no token"} {
			reply := s.Post(user, formatRequest("tools/list"))
			assertContains(t, name, reply.Body, c.expected...)
			assertNotContains(t, name, reply.Body, "write_note")
		}
	}

	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, progress+event, streamHeader...))
	resumed := s.Do(http.MethodGet, s.URL("/notes"), "", "X-End-User", "alice", "Last-Event-ID", "event-6")
	assertContains(t, "a resumed stream", resumed.Body, filtered...)
	assertNotContains(t, "a resumed stream", resumed.Body, "write_note")
}

func TestRequireLimitsAnUpstream(t *testing.T) {
	f, provider := newFleet(t), newProvider(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	f.Configure("require groups finance")
	f.Upstreams += "upstream open " + f.NewMCP(f.Issuer).Endpoint() + "\n" + formatAgentJWTConfig(provider, "")
	f.BrowserUser = fmt.Sprintf("browser_user oidc %s {\nclient_id %s\n}", provider.URL, servers.AgentAudience)
	s := f.Start()

	provider.SetClaims(servers.Document{"groups": []string{"finance"}})
	browser := servers.NewBrowser("alice")
	assertContains(t, "a member's page", f.Open(browser, f.PublicURL+"/").Body, "/connect/notes", "/connect/open")
	assertEqual(t, "a member's consent", harness.Must(browser.Submit(t.Context(), f.Origin, f.PublicURL+"/connect/notes", nil))(t).Status, http.StatusOK)
	member := bearerHeader(provider.SignJWT("alice", servers.Document{"groups": []string{"finance"}}))
	assertEqual(t, "a member's call", callWhoami(t, s, member...), "alice")
	assertContains(t, "a member's status", s.Do(http.MethodGet, s.URL("/_sidecar/connections"), "", member...).Body, `"notes"`, `"open"`)

	provider.SetClaims(servers.Document{"groups": []string{"sales"}})
	browser = servers.NewBrowser("alice")
	page := f.Open(browser, f.PublicURL+"/").Body
	assertContains(t, "a former member's page", page, "/connect/open")
	assertNotContains(t, "a former member's page", page, "notes")
	assertEqual(t, "a former member's link", f.Open(browser, f.PublicURL+"/connect/notes").Status, http.StatusForbidden)
	requestCount := len(f.Notes.Requests("/"))
	for _, claims := range []servers.Document{{"groups": []string{"sales"}}, nil} {
		other := bearerHeader(provider.SignJWT("alice", claims))
		assertEqual(t, "a call", callWhoami(t, s, other...), "200 denied")
		assertEqual(t, "a list", summarizeReply(s.Do(http.MethodPost, s.URL("/notes"), formatRequest("tools/list"), other...)), "403 denied")
		assertEqual(t, "a stream", summarizeReply(s.Do(http.MethodGet, s.URL("/notes"), "", other...)), "403 denied")
		for _, path := range []string{"/_sidecar/connections", "/unknown"} {
			body := s.Do(http.MethodGet, s.URL(path), "", other...).Body
			assertContains(t, path, body, "open")
			assertNotContains(t, path, body, "notes")
		}
	}
	assertEqual(t, "requests that reached the server", len(f.Notes.Requests("/"))-requestCount, 0)
	waitForAuditLines(t, s, "refusal", 7)
}

func TestStreamEndsWithThePolicyThatAdmittedIt(t *testing.T) {
	f, provider := newFleet(t), newProvider(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	s := f.Start()
	assertEnded := func(events <-chan string) {
		t.Helper()
		assertContains(t, "the last event", harness.Receive(t, events, "the subscription's result"), `"resultType":"complete"`)
		assertEqual(t, "the stream's end", harness.Receive(t, events, "the stream's end"), "EOF")
	}
	events := openListenStream(t, s, "alice")
	f.Configure("handshake_timeout 20s")
	s.Reload()
	s.Connect("alice")
	assertPromptEvent(t, events, "list_changed") // another setting leaves it open

	f.Configure("require groups finance")
	f.Upstreams += formatAgentJWTConfig(provider, "")
	s.Reload()
	assertEnded(events)

	expiringJWT := provider.SignJWT("alice", servers.Document{"groups": "finance", "exp": time.Now().Add(2 * time.Second).Unix()})
	body, header := formatStatelessRequest("subscriptions/listen", `"notifications":{"toolsListChanged":true},`)
	events = openEventStream(t, s, "alice", http.MethodPost, body, append(header, bearerHeader(expiringJWT)...)...)
	assertContains(t, "the first event", harness.Receive(t, events, "the acknowledgement"), acknowledged)
	assertEnded(events)
}

func TestAuditCalls(t *testing.T) {
	const headerTraceID, metaTraceID = "0af7651916cd43dd8448eb211c80319c", "4bf92f3577b34da6a3ce929d0e0e4736"
	f := newFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	f.Configure("deny_tools write_note")
	f.Upstreams += "audit calls\n"
	s := f.Start()
	s.Connect("alice")
	traceHeader := []string{"Traceparent", "00-" + headerTraceID + "-b7ad6b7169203331-01"}
	withArguments := `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"arguments":{"text":"` + strings.Repeat("private ", 100_000) +
		`"},"_meta":{"traceparent":"00-` + metaTraceID + `-00f067aa0ba902b7-01"},"name":"whoami"}}`
	var lineCount int
	for _, c := range []struct {
		user, body string
		header     []string
		expected   string
	}{
		{"alice", harness.FormatToolCall("whoami"), traceHeader, "alice notes tools/call whoami forwarded 200 " + headerTraceID},
		{"alice", withArguments, traceHeader, "alice notes tools/call whoami forwarded 200 " + metaTraceID},
		{"alice", harness.FormatToolCall("write_note"), nil, "alice notes tools/call write_note denied 200 "},
		{"bob", formatRequest("tools/list"), nil, "bob notes tools/list  consent_required 200 "},
		{"", harness.FormatToolCall("whoami"), nil, " notes POST  no_user 403 "},
		{"alice", "[" + formatRequest("ping") + "," + harness.FormatToolCall("write_note") + "]", nil,
			"alice notes ping  denied 200 \nalice notes tools/call write_note denied 200 "},
	} {
		s.Post(c.user, c.body, c.header...)
		var summaries []string
		for _, line := range waitForAuditLines(t, s, "call", lineCount+strings.Count(c.expected, "\n")+1)[lineCount:] {
			summaries = append(summaries, fmt.Sprintf("%s %s %s %s %s %d %s", line.User, line.Upstream, line.Method, line.Tool, line.Outcome, line.Status, line.TraceID))
			assertEqual(t, "the duration is positive", line.Duration > 0, true)
			lineCount++
		}
		assertEqual(t, "the audit lines", strings.Join(summaries, "\n"), c.expected)
	}
	longBatch := "[" + strings.Repeat(formatRequest("ping")+",", 1000) + harness.FormatToolCall("whoami") + "]"
	f.Configure("")
	f.Upstreams += "audit calls\n"
	s.Reload()
	assertEqual(t, "a batch that could not be logged whole", s.Post("alice", longBatch).Reason(), "too_large")
	assertNotContains(t, "the log", s.Output(), "private")
}
