// Package servers implements a sidecar's peers, on loopback: a strict issuer, an MCP server, a host
// application, a browser and an agent. The tests and the demo share them.
package servers

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
)

// SecretPrefix starts every token, code and secret that these servers generate, so that
// a leak is easy to find.
const SecretPrefix = "SECRET-"

// A Request is a recorded HTTP request.
type Request struct {
	Method, Path string
	Header       http.Header
	Host         string
	Form         url.Values // the query, and a form body
	Body         string
	Status       int // zero until the response starts
}

// RPCName returns the JSON-RPC method of the request, with the tool if it is a call.
func (r Request) RPCName() string {
	var m struct {
		Method string
		Params struct{ Name string }
	}
	_ = json.Unmarshal([]byte(r.Body), &m) // a body that is not JSON-RPC has no method
	return strings.TrimSpace(m.Method + " " + m.Params.Name)
}

// IsClientProbe reports whether the request has a refresh token that no issuer generated, and
// so only tests the client's credentials.
func (r Request) IsClientProbe() bool {
	return r.Form.Has("refresh_token") && !strings.HasPrefix(r.Form.Get("refresh_token"), SecretPrefix)
}

// An Interceptor responds instead of a server's handler, or passes the request to next.
type Interceptor func(w http.ResponseWriter, r *http.Request, next http.Handler)

// ReplyWith returns an Interceptor that sends a fixed response. header holds alternating names and values.
func ReplyWith(status int, body string, header ...string) Interceptor {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		for pair := range slices.Chunk(header, 2) {
			w.Header().Add(pair[0], pair[1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// A Server records its requests, and lets a test intercept any path.
type Server struct {
	*httptest.Server

	mu           sync.Mutex
	requests     []*Request
	interceptors map[string]Interceptor
	observer     func(Request)
	restarted    *httptest.Server // serves the same URL after Restart
}

// NewServer starts a server on loopback.
func NewServer(handler http.Handler) *Server {
	s := &Server{interceptors: map[string]Interceptor{}}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		_ = r.ParseForm()
		r.Body = io.NopCloser(bytes.NewReader(body))
		seen := &Request{Method: r.Method, Path: r.URL.Path, Header: r.Header.Clone(), Host: r.Host, Form: r.Form, Body: string(body)}

		s.mu.Lock()
		s.requests = append(s.requests, seen)
		intercept := s.interceptors[r.URL.Path]
		s.mu.Unlock()

		w = &statusRecorder{ResponseWriter: w, server: s, request: seen}
		if intercept != nil {
			intercept(w, r, handler)
		} else {
			handler.ServeHTTP(w, r)
		}
	}))
	return s
}

// Close stops the server, and closes open streams.
func (s *Server) Close() {
	s.mu.Lock()
	running := cmp.Or(s.restarted, s.Server)
	s.mu.Unlock()
	running.Listener.Close()
	running.CloseClientConnections()
	running.Close()
}

// Intercept routes the requests for path to intercept. Nil restores the default handler.
func (s *Server) Intercept(path string, intercept Interceptor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.interceptors[path] = intercept
}

// SetObserver sets a function that is called with each request when its response starts.
func (s *Server) SetObserver(observer func(Request)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.observer = observer
}

// Requests returns the recorded requests whose path starts with prefix.
func (s *Server) Requests(prefix string) []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	var found []Request
	for _, r := range s.requests {
		if strings.HasPrefix(r.Path, prefix) {
			found = append(found, *r)
		}
	}
	return found
}

type statusRecorder struct {
	http.ResponseWriter
	server  *Server
	request *Request
	once    sync.Once
}

func (w *statusRecorder) recordStatus(status int) {
	w.once.Do(func() {
		w.server.mu.Lock()
		defer w.server.mu.Unlock()
		w.request.Status = status
		if w.server.observer != nil {
			w.server.observer(*w.request)
		}
	})
}

func (w *statusRecorder) WriteHeader(status int) {
	w.recordStatus(status)
	w.ResponseWriter.WriteHeader(status)
}

func (w *statusRecorder) Write(p []byte) (int, error) {
	w.recordStatus(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *statusRecorder) Flush() {
	w.recordStatus(http.StatusOK)
	_ = http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *statusRecorder) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// A Document is a JSON object whose fields a test may modify.
type Document map[string]any

// EditJSON returns an Interceptor that modifies the server's JSON response.
func EditJSON(edit func(Document)) Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		recorder, document := httptest.NewRecorder(), Document{}
		next.ServeHTTP(recorder, r)
		_ = json.Unmarshal(recorder.Body.Bytes(), &document) // on failure, edit receives an empty document
		edit(document)
		WriteJSON(w, recorder.Code, document)
	}
}

// WriteJSON writes document as a JSON response.
func WriteJSON(w http.ResponseWriter, status int, document Document) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(document)
}
