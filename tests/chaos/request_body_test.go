//go:build chaos

package chaos

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestLargeCallsAnsweredWithQuietStreams(t *testing.T) {
	const callCount, bodyBytes = 24, 30 << 20
	f := harness.NewFleet(t)
	server := servers.NewQuietStreamServer()
	t.Cleanup(server.Close)
	f.Upstreams = fmt.Sprintf("upstream notes %s {\ngrant shared_key %s\n}", server.URL, harness.WriteFile(t, "key", "key"))
	s := f.Start()
	body := harness.FormatToolCall("whoami") + strings.Repeat(" ", bodyBytes)

	var calls errgroup.Group
	for range callCount {
		calls.Go(func() error {
			stream, err := s.Send(t.Context(), http.MethodPost, s.URL("/notes"), body)
			if err == nil {
				t.Cleanup(func() { stream.Body.Close() })
				assertEqual(t, "the reply's type", stream.Header.Get("Content-Type"), "text/event-stream")
			}
			return err
		})
	}
	assertEqual(t, "the calls' error", calls.Wait(), nil)
	harness.WaitUntil(t, "the temporary files to close", func() bool { return s.SumBodyFileBytes() == 0 })
	t.Logf("%d calls of %d MiB, answered with a quiet stream: %d bytes on disk", callCount, bodyBytes>>20, s.SumBodyFileBytes())
}
