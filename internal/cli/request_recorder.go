package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"time"
)

// A requestRecord describes a sent request. It omits anything that could be a secret.
type requestRecord struct {
	Method   string        `json:"method"`
	URL      string        `json:"url"`
	Detail   string        `json:"detail,omitempty"`
	Status   int           `json:"status"` // 0 if there was no reply
	Duration time.Duration `json:"nanoseconds"`
}

func (r requestRecord) String() string {
	status := "---"
	if r.Status != 0 {
		status = fmt.Sprint(r.Status)
	}
	return fmt.Sprintf("  %s %6s  %-4s %s%s", status, r.Duration.Round(time.Millisecond), r.Method, r.URL, r.Detail)
}

// A requestRecorder reports each request that passes through the transports it wraps.
type requestRecorder struct {
	mu        sync.Mutex // serializes the calls to onRequest
	onRequest func(requestRecord)
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (r *requestRecorder) wrapTransport(next http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		redactedURL := url.URL{Scheme: req.URL.Scheme, Host: req.URL.Host, Path: req.URL.Path}
		record := requestRecord{Method: req.Method, URL: redactedURL.String(), Detail: describeRequest(req)}
		startedAt := time.Now()
		resp, err := next.RoundTrip(req)
		record.Duration = time.Since(startedAt)
		if err == nil {
			record.Status = resp.StatusCode
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.onRequest(record)
		return resp, err
	})
}

// describeRequest returns the grant type of a token request, or else the JSON-RPC method of req
// and whether it has credentials.
func describeRequest(req *http.Request) string {
	form, _ := url.ParseQuery(string(readBody(req, "application/x-www-form-urlencoded")))
	if form.Has("grant_type") {
		return "  grant_type=" + form.Get("grant_type")
	}
	var message struct{ Method string }
	_ = json.Unmarshal(readBody(req, "application/json"), &message) // any other body has no method
	description := ""
	if message.Method != "" {
		description = "  " + message.Method
	}
	if req.Header.Get("Authorization") != "" {
		description += "  Authorization: [hidden]"
	}
	return description
}

// readBody returns req's body if it has contentType, or nil. It does not consume the body.
func readBody(req *http.Request, contentType string) []byte {
	if req.Header.Get("Content-Type") != contentType || req.GetBody == nil {
		return nil
	}
	body, err := req.GetBody()
	if err != nil {
		return nil
	}
	text, _ := io.ReadAll(body) // it is in memory
	return text
}
