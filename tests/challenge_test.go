package tests

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

const progressNotification = `{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":1,"progress":1}}`

func formatChallenge(f *harness.Fleet) string {
	return `Bearer resource_metadata="` + f.Notes.URL + servers.ResourceMetadataPath + `"`
}

func formatChallengeJSON(f *harness.Fleet) string { return strconv.Quote(formatChallenge(f)) }

func formatToolError(challengeJSON string) string {
	return `{"jsonrpc":"2.0","id":1,"result":{"isError":true,"content":[],"_meta":{"mcp/www_authenticate":` + challengeJSON + `}}}`
}

func formatEvent(message string) string { return "event: message\ndata: " + message + "\n\n" }

func TestChallengeHeaderUnderAnyStatus(t *testing.T) {
	f := newFleet(t)
	other := f.NewMCP(f.Issuer)
	s := f.Start()
	for _, status := range []int{403, 200, 302, 307, 400, 404, 500} {
		f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(status, "", "WWW-Authenticate", formatChallenge(f), "Location", other.Endpoint()))
		assertEqual(t, fmt.Sprint(status, " without a token"), summarizeReply(s.Post("alice", harness.FormatToolCall("whoami"))), "200 consent_required")
	}
	s.Connect("alice")
	for index, status := range []int{403, 302} {
		f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			_, isValid := f.Issuer.Introspect(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
			if isValid {
				next.ServeHTTP(w, r)
				return
			}
			servers.ReplyWith(status, "", "WWW-Authenticate", formatChallenge(f), "Location", other.Endpoint())(w, r, next)
		})
		f.Issuer.InvalidateAccessTokens()
		assertEqual(t, fmt.Sprint(status, " with a stale token"), summarizeReply(s.Post("alice", initializeRequest)), "200")
		assertEqual(t, "refreshes", countRefreshes(f), index+1)
	}
	assertEqual(t, "requests to the Location", len(other.Requests("/")), 0)
}

func TestChallengeInTheResponseBody(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	challenge := formatChallengeJSON(f)
	meta := `{"mcp/www_authenticate":` + challenge + `}`
	for message, isChallenge := range map[string]bool{
		formatToolError(challenge):                                                   true,
		formatToolError(`["Basic realm=a",` + challenge + `]`):                       true,
		formatToolError("[" + strconv.Quote("'"+formatChallenge(f)+"'") + "]"):       true,
		`{"jsonrpc":"2.0","id":1,"error":{"code":-1,"data":{"_meta":` + meta + `}}}`: true,
		`{"jsonrpc":"2.0","id":1,"error":{"code":-1,"data":` + meta + `}}`:           true,

		formatToolError("[]"): false,
		formatToolError("7"):  false,
		`{"jsonrpc":"2.0","id":1,"result":{"_meta":` + meta + `}}`:                            false,
		`{"jsonrpc":"2.0","id":1,"result":{"isError":true,"structuredContent":` + meta + `}}`: false,
		strings.Repeat(" ", mib) + formatToolError(challenge):                                 false,
	} {
		for _, framing := range [][2]string{
			{"application/json", message},
			{"text/event-stream", formatEvent(message)},
			{"text/event-stream", ": ping\r\nid: 1\r\ndata:\r\n\r\ndata:" + message + "\r\n\r\n"},
			{"text/event-stream", "data: " + message},
		} {
			contentType, body := framing[0], framing[1]
			f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, body, "Content-Type", contentType))
			reply := s.Post("alice", harness.FormatToolCall("whoami"))
			if isChallenge {
				assertContains(t, "the reply to "+body, reply.Body, `"reason":"consent_required"`, f.PublicURL+"/connect/notes")
			} else if reply.Body != body || reply.Reason() != "" {
				t.Errorf("%.200q was not forwarded unchanged: %.200q", strings.TrimSpace(body), reply.Body)
			}
		}
	}

	// A challenge to initialize gets a stub session, even after a notification.
	body := formatEvent(progressNotification) + formatEvent(formatToolError(challenge))
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, body, "Content-Type", "text/event-stream"))
	reply := s.Post("alice", initializeRequest)
	assertEqual(t, "the reason, and whether there is a session", fmt.Sprint(reply.Reason(), " ", reply.Header.Get("Mcp-Session-Id") != ""), "consent_required true")

	s.Connect("alice")
	assertEqual(t, "the reply to a call with a token", s.Post("alice", harness.FormatToolCall("whoami")).Body, body)
	assertEqual(t, "refreshes", countRefreshes(f), 0)
}

func TestEventsBeforeAChallengeAreNotDelayed(t *testing.T) {
	const result = `{"jsonrpc":"2.0","id":1,"result":{}}`
	for name, c := range map[string]struct {
		firstEvent string
		retry      servers.Interceptor // if set, the user connects while the call is in progress
		expected   string
	}{
		"notification":   {formatEvent(progressNotification), nil, `"reason":"consent_required"`},
		"server request": {formatEvent(`{"jsonrpc":"2.0","id":1,"method":"ping"}`), nil, `"reason":"consent_required"`},
		"comment":        {": ping\n", nil, `"reason":"consent_required"`},
		"JSON retry":     {formatEvent(progressNotification), servers.ReplyWith(200, strings.ReplaceAll(result, ",", ",\r\n"), "Content-Type", "application/json"), result},
		"stream retry":   {formatEvent(progressNotification), servers.ReplyWith(200, formatEvent(result), "Content-Type", "text/event-stream"), result},
		"failed retry":   {formatEvent(progressNotification), servers.ReplyWith(502, "<html>"), `"reason":"upstream_unavailable"`},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			link := s.GetConnection("alice", "notes").ConnectURL
			release := make(chan struct{})
			f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				switch {
				case r.Header.Get("X-Call") == "":
					next.ServeHTTP(w, r)
				case r.Header.Get("Authorization") != "":
					c.retry(w, r, next)
				default:
					servers.ReplyWith(http.StatusOK, c.firstEvent, "Content-Type", "text/event-stream")(w, r, next)
					_ = http.NewResponseController(w).Flush()
					select {
					case <-release:
						fmt.Fprint(w, formatEvent(formatToolError(formatChallengeJSON(f))))
					case <-r.Context().Done():
					}
				}
			})
			ctx, cancel := context.WithTimeout(t.Context(), harness.WaitTimeout)
			defer cancel()
			resp := harness.Must(s.Send(ctx, http.MethodPost, s.URL("/notes"), harness.FormatToolCall("whoami"), "X-End-User", "alice", "X-Call", "1"))(t)
			defer resp.Body.Close()
			firstEvent := make([]byte, len(c.firstEvent))
			harness.Must(io.ReadFull(resp.Body, firstEvent))(t)
			assertEqual(t, "the first event", string(firstEvent), c.firstEvent)
			if c.retry != nil {
				f.CompleteConsent("alice", link)
			}
			close(release)

			rest := string(harness.Must(io.ReadAll(resp.Body))(t))
			message := strings.TrimSuffix(strings.TrimPrefix(rest, "event: message\ndata: "), "\n\n")
			assertEqual(t, "the rest of the stream", rest, formatEvent(message))
			assertEqual(t, "the response's id", parseJSON[struct{ ID int }](t, message).ID, 1)
			assertContains(t, "the response", message, c.expected)
			assertNotContains(t, "the response", message, "www_authenticate", "\n")
		})
	}
}

const toolResult = `{"jsonrpc":"2.0","id":1,"result":{"content":[]}}`

func TestSuccessfulResultWithAChallengeHeaderIsForwarded(t *testing.T) {
	f := newFleet(t)
	s := f.Start()
	for message, isChallenge := range map[string]bool{
		toolResult:             false,
		"[" + toolResult + "]": false,
		`{"jsonrpc":"2.0","id":1,"result":{"padding":"` + strings.Repeat("x", mib) + `"}}`: false,

		`{"jsonrpc":"2.0","id":1,"result":{"isError":true}}`: true,
		`{"jsonrpc":"2.0","id":1,"error":{"code":-1}}`:       true,
		"<html>": true,
	} {
		for contentType, body := range map[string]string{"application/json": message, "text/event-stream": formatEvent(message)} {
			f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, body, "Content-Type", contentType, "WWW-Authenticate", formatChallenge(f)))
			reply := s.Post("alice", harness.FormatToolCall("write_note"))
			if isChallenge {
				assertContains(t, "the reply to "+body, reply.Body, `"reason":"consent_required"`)
			} else if reply.Body != body || reply.Header.Get("WWW-Authenticate") != "" {
				t.Errorf("%.100q was not forwarded without its challenge header: %.200q", body, reply.Body)
			}
		}
	}
}

func TestResendNeedsMoreThanAChallengeHeader(t *testing.T) {
	const challengeInBody = "challenge in the body"
	for name, c := range map[string]struct {
		status            int
		body              string
		expectedReply     string
		expectedSendCount int32
	}{
		"result":        {200, toolResult, "200", 1},
		"tool error":    {200, formatToolError("[]"), "200 upstream_unavailable", 1},
		"no message":    {202, "", "200 upstream_unavailable", 1},
		"server error":  {500, "", "200 upstream_unavailable", 1},
		"client error":  {403, "", "200", 2},
		challengeInBody: {200, "", "200", 2},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			s := f.Start()
			link := s.GetConnection("alice", "notes").ConnectURL
			if name == challengeInBody {
				c.body = formatToolError(formatChallengeJSON(f))
			}
			var sendCount atomic.Int32
			f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if r.Header.Get("X-Call") == "" {
					next.ServeHTTP(w, r)
					return
				}
				sendCount.Add(1)
				if r.Header.Get("Authorization") != "" {
					fmt.Fprint(w, toolResult)
					return
				}
				f.CompleteConsent("alice", link)
				servers.ReplyWith(c.status, c.body, "WWW-Authenticate", formatChallenge(f))(w, r, next)
			})
			assertEqual(t, "the reply", summarizeReply(s.Post("alice", harness.FormatToolCall("write_note"), "X-Call", "1")), c.expectedReply)
			assertEqual(t, "the send count", sendCount.Load(), c.expectedSendCount)
			assertEqual(t, "counted retries", s.SumMetric("retries_total"), float64(c.expectedSendCount-1))
			assertEqual(t, "the next reply", s.Post("alice", harness.FormatToolCall("write_note"), "X-Call", "1").Body, toolResult)
		})
	}
}
