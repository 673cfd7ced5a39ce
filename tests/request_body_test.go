package tests

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestTemporaryFilesAreLimitedAndFreedBeforeTheReplyEnds(t *testing.T) {
	f := newFleet(t)
	server := servers.NewQuietStreamServer()
	t.Cleanup(server.Close)
	f.Upstreams = fmt.Sprintf("max_body 1GiB\nupstream notes %s {\ngrant shared_key %s\n}", server.URL, harness.WriteFile(t, "key", "key"))
	s := f.Start()
	mebibyte := strings.Repeat(" ", 1<<20)
	// startUpload sends the first sentMiB of a body of declaredMiB.
	startUpload := func(declaredMiB, sentMiB int) net.Conn {
		conn := harness.Must(net.Dial("tcp", s.AgentAddress))(t)
		t.Cleanup(func() { conn.Close() })
		harness.Must(fmt.Fprintf(conn, "POST /notes HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n", s.AgentAddress, declaredMiB<<20))(t)
		for range sentMiB {
			harness.Must(io.WriteString(conn, mebibyte))(t)
		}
		return conn
	}
	waitForFileBytes := func(minimum int64) {
		harness.WaitUntil(t, "the temporary files to grow", func() bool { return s.SumBodyFileBytes() > minimum })
	}

	// The first upload takes all 128 MiB of memory. Together, they reserve all but 1 MiB of the files.
	first := startUpload(1024, 129)
	waitForFileBytes(0)
	second := startUpload(127, 2)
	waitForFileBytes(2 << 20)
	body := harness.FormatToolCall("whoami") + strings.Repeat(mebibyte, 2)
	refusal := s.Post("alice", body)
	assertEqual(t, "the reason", refusal.Reason(), "overloaded")
	assertEqual(t, "Retry-After", refusal.Header.Get("Retry-After"), "1")
	assertContains(t, "the refusal", refusal.Body, `"id":1`, "temporary files", "1073741824 bytes")

	second.Close()
	harness.WaitUntil(t, "the second upload's file to close", func() bool { return s.SumBodyFileBytes() < 1<<20 })
	stream := harness.Must(s.Send(t.Context(), http.MethodPost, s.URL("/notes"), body))(t)
	defer stream.Body.Close()
	assertEqual(t, "the reply's type", stream.Header.Get("Content-Type"), "text/event-stream")
	first.Close()
	harness.WaitUntil(t, "the answered call's file to close", func() bool { return s.SumBodyFileBytes() == 0 })
}
