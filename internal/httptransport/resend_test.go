package httptransport

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/mcpsidecar/mcp-sidecar/internal/dialguard"
)

// startResettingServer starts an HTTP/2 server that reads each request completely, and then
// calls endStream. It returns the server's URL and both kinds of transport.
func startResettingServer(t *testing.T, requestCount *atomic.Int32, endStream func(*http2.Framer, uint32) error) (string, []http.RoundTripper) {
	server := httptest.NewUnstartedServer(nil)
	server.TLS = &tls.Config{NextProtos: []string{"h2"}}
	server.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) {
		framer := http2.NewFramer(conn, conn)
		_, err := io.ReadFull(conn, make([]byte, len(http2.ClientPreface)))
		if err == nil {
			err = framer.WriteSettings()
		}
		for err == nil {
			var frame http2.Frame
			frame, err = framer.ReadFrame()
			if last, ok := frame.(interface{ StreamEnded() bool }); ok && last.StreamEnded() {
				requestCount.Add(1)
				err = endStream(framer, frame.Header().StreamID)
			}
		}
	}}
	server.StartTLS()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())
	guard := dialguard.New(dialguard.Config{Upstream: &url.URL{Scheme: "https", Host: server.Listener.Addr().String()}, Roots: roots})
	return server.URL, []http.RoundTripper{NewOAuth(guard), NewForwarding(guard)}
}

func writeGoAway(f *http2.Framer, _ uint32) error { return f.WriteGoAway(0, http2.ErrCodeNo, nil) }

func TestBodyIsResentOnlyIfUnprocessed(t *testing.T) {
	for name, c := range map[string]struct {
		endStream func(*http2.Framer, uint32) error
		expected  int32
	}{
		"a protocol error": {func(f *http2.Framer, id uint32) error { return f.WriteRSTStream(id, http2.ErrCodeProtocol) }, 1},
		"a refused stream": {func(f *http2.Framer, id uint32) error { return f.WriteRSTStream(id, http2.ErrCodeRefusedStream) }, 3},
		"a GOAWAY":         {writeGoAway, 3},
	} {
		var bodyCount atomic.Int32
		target, transports := startResettingServer(t, &bodyCount, c.endStream)
		for _, transport := range transports {
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, target, strings.NewReader("once"))
			resp, err := transport.RoundTrip(req)
			if err == nil {
				resp.Body.Close()
			}
			actual := bodyCount.Swap(0)
			if actual != c.expected {
				t.Errorf("after %s the body was sent %d times, expected %d", name, actual, c.expected)
			}
		}
	}
}

func TestRedialsAfterGoAwayAreLimited(t *testing.T) {
	var requestCount atomic.Int32
	target, transports := startResettingServer(t, &requestCount, writeGoAway)
	for _, transport := range transports {
		for _, method := range []string{http.MethodGet, http.MethodDelete} {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			req, _ := http.NewRequestWithContext(ctx, method, target, nil)
			resp, err := transport.RoundTrip(req)
			cancel()
			if err == nil {
				resp.Body.Close()
			}
			// The last connection of the previous request may be reused.
			actual := requestCount.Swap(0)
			if actual < 3 || actual > 4 || !errors.Is(err, errRepeatedGoAway) {
				t.Errorf("a %s was sent %d times, and ended with %v", method, actual, err)
			}
		}
	}
}
