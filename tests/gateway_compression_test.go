package tests

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// compressBody applies each coding in a Content-Encoding value. "Deflate" omits the zlib header.
func compressBody(body []byte, codings string) []byte {
	for coding := range strings.SplitSeq(codings, ", ") {
		var buffer bytes.Buffer
		var encoder io.WriteCloser
		switch coding {
		case "gzip":
			encoder = gzip.NewWriter(&buffer)
		case "deflate":
			encoder = zlib.NewWriter(&buffer)
		case "Deflate":
			encoder, _ = flate.NewWriter(&buffer, flate.DefaultCompression)
		case "br":
			encoder = brotli.NewWriter(&buffer)
		case "zstd":
			encoder, _ = zstd.NewWriter(&buffer)
		}
		_, _ = encoder.Write(body)
		encoder.Close()
		body = buffer.Bytes()
	}
	return body
}

// newCompressor compresses the replies to requests that ask for no compression.
func newCompressor(codings string) servers.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Header.Get("Accept-Encoding") != "identity" {
			next.ServeHTTP(w, r)
			return
		}
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, r)
		maps.Copy(w.Header(), recorder.Header())
		w.Header().Set("Content-Encoding", codings)
		w.WriteHeader(recorder.Code)
		_, _ = w.Write(compressBody(recorder.Body.Bytes(), codings))
	}
}

func TestCompressedRepliesAreDecoded(t *testing.T) {
	for _, codings := range []string{"gzip", "deflate", "Deflate", "br", "zstd", "gzip, br"} {
		t.Run(codings, func(t *testing.T) {
			f := newFleet(t)
			f.Notes.Intercept(servers.MCPPath, newCompressor(codings))
			f.Notes.Intercept(servers.ResourceMetadataPath, newCompressor(codings))
			for _, path := range []string{servers.IssuerMetadataPath, "/register", "/token"} {
				f.Issuer.Intercept(path, newCompressor(codings))
			}
			s := f.Start()
			session := s.Post("alice", initializeRequest).Header.Get("Mcp-Session-Id")
			s.Connect("alice")
			assertContains(t, "a bridged call", s.Post("alice", harness.FormatToolCall("whoami"), "Mcp-Session-Id", session).Body, `"text":"alice"`)
			assertRequestHeader(t, f.Issuer.Server, "Accept-Encoding", "identity", "/.well-known", "/register", "/token")
			for _, r := range f.Notes.Requests(servers.MCPPath) {
				assertEqual(t, "initialize asks for no compression", r.RPCName() != "initialize" || r.Header.Get("Accept-Encoding") == "identity", true)
			}

			toolError := formatToolError(formatChallengeJSON(f))
			for contentType, body := range map[string]string{"application/json": toolError, "text/event-stream": formatEvent(toolError)} {
				f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusOK, string(compressBody([]byte(body), codings)), "Content-Type", contentType, "Content-Encoding", codings))
				assertEqual(t, "a challenge in "+contentType, s.Post("bob", harness.FormatToolCall("whoami")).Reason(), "consent_required")
			}
		})
	}
}

func TestReplyLimitAppliesAfterDecoding(t *testing.T) {
	f := newFleet(t)
	metadata := compressBody([]byte(`{"issuer":"`+strings.Repeat("a", 8*mib)+`"}`), "gzip")
	f.Issuer.Intercept(servers.IssuerMetadataPath, servers.ReplyWith(http.StatusOK, string(metadata), "Content-Encoding", "gzip"))
	assertCommandFails(t, runCommand(t, f.NewSidecar(), "check", "notes"), "over the limit of 256 KiB")
}
