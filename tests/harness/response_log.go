package harness

import (
	"bytes"
	"io"
	"net/http"
	"sync"
)

const vaultTokenPrefix = "hvs."

// A responseLog records the sidecars' responses, up to a size limit that bounds memory in load
// tests.
type responseLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *responseLog) Write(p []byte) (int, error) {
	const maxSize = 16 << 20
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.text.Len() < maxSize {
		l.text.Write(p)
	}
	return len(p), nil
}

func (l *responseLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

type recordingTransport struct {
	log  *responseLog
	next http.RoundTripper
}

func (r recordingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := r.next.RoundTrip(req)
	if err == nil {
		_ = resp.Header.Write(r.log)
		resp.Body = struct {
			io.Reader
			io.Closer
		}{io.TeeReader(resp.Body, r.log), resp.Body}
	}
	return resp, err
}
