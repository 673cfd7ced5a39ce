//go:build chaos

package chaos

import (
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestStreamEndsCleanlyAfterAQuietMinute(t *testing.T) {
	t.Parallel()
	const event = "data: {}\n\n"
	f := harness.NewFleet(t)
	s := f.Start()
	s.Connect("alice")
	f.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", "text/event-stream")
		_, _ = io.WriteString(w, event) // the reply is checked below
		w.(http.Flusher).Flush()
		select {
		case <-time.After(70 * time.Second):
		case <-r.Context().Done():
		}
	})
	assertEqual(t, "the stream", s.Post("alice", harness.FormatToolCall("wait")).Body, event)
}
