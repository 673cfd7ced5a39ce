package servers

import (
	"io"
	"net/http"
	"net/http/httptest"
)

// NewQuietStreamServer starts a server that discards each request's body, and then responds with
// an event stream that has no events.
func NewQuietStreamServer() *httptest.Server {
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body) // fails only if the client has disconnected
		w.Header().Set("Content-Type", "text/event-stream")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
}
