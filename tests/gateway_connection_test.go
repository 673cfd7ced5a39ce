package tests

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// A natListener resets a connection from before dropConnections when it next carries data.
type natListener struct {
	net.Listener
	epoch atomic.Int32
}

type natConn struct {
	net.Conn
	listener *natListener
	epoch    int32
}

func (l *natListener) dropConnections() { l.epoch.Add(1) }

func (l *natListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &natConn{conn, l, l.epoch.Load()}, nil
}

func (c *natConn) Read(p []byte) (int, error) {
	count, err := c.Conn.Read(p)
	if count == 0 || c.epoch == c.listener.epoch.Load() {
		return count, err
	}
	_ = c.Conn.(*net.TCPConn).SetLinger(0)
	c.Close()
	return 0, net.ErrClosed
}

func TestOneResetDiscardsThePooledConnections(t *testing.T) {
	const connectionCount = 30
	for _, protocol := range []string{"http", "https", "h2"} {
		t.Run(protocol, func(t *testing.T) {
			f := newFleet(t)
			release := make(chan struct{})
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				w.Header().Set("Content-Type", "text/event-stream")
				fmt.Fprint(w, formatEvent(progressNotification))
				_ = http.NewResponseController(w).Flush()
				select {
				case <-release:
				case <-r.Context().Done():
				}
			}))
			nat := &natListener{Listener: server.Listener}
			server.Listener, server.EnableHTTP2 = nat, protocol == "h2"
			server.Config.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: 1}
			settings := ""
			if protocol == "http" {
				server.Start()
			} else {
				server.StartTLS()
				settings = "ca_file " + writeCAFile(t, server)
			}
			t.Cleanup(server.Close)
			f.Upstreams = fmt.Sprintf("upstream notes %s {\n%s\n}", server.URL, settings)
			s := f.Start()

			// Each open stream occupies one connection.
			var streams []*http.Response
			for range connectionCount {
				streams = append(streams, harness.Must(s.Send(t.Context(), http.MethodPost, s.URL("/notes"), formatRequest("ping"), "X-End-User", "alice"))(t))
			}
			close(release)
			for _, stream := range streams {
				harness.Must(io.ReadAll(stream.Body))(t)
				stream.Body.Close()
			}
			nat.dropConnections()
			failureCount := 0
			for range connectionCount {
				if s.Post("alice", formatRequest("ping")).Reason() != "" {
					failureCount++
				}
			}
			assertEqual(t, "failed calls", failureCount, 1)
		})
	}
}

func TestIdempotencyKeyCausesNoResend(t *testing.T) {
	f := newFleet(t)
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		if r.Header.Get("X-Abort") != "" {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprint(w, "{}")
	})
	s := f.Start()
	for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
		for method, body := range map[string]string{http.MethodPost: harness.FormatToolCall("write_note"), http.MethodDelete: ""} {
			s.Post("alice", formatRequest("ping")) // net/http resends only on a reused connection
			requestCount := len(f.Notes.Requests(servers.MCPPath))
			reply := s.Do(method, s.URL("/notes"), body, "X-End-User", "alice", name, "key-1", "X-Abort", "1")
			assertEqual(t, "the reason", reply.Reason(), "upstream_unavailable")
			assertEqual(t, "sends of "+method+" with "+name, len(f.Notes.Requests(servers.MCPPath))-requestCount, 1)
			assertEqual(t, name, last(f.Notes.Requests(servers.MCPPath)).Header[name], []string{"key-1"})
		}
	}
}
