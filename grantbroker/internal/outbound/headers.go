package outbound

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/config"
	"github.com/mcpsidecar/mcp-sidecar/internal/dialguard"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

// A cachedHeader is a configured header with its current value.
type cachedHeader struct {
	name  string // in canonical form
	value *secretfile.Cache[string]
}

func newCachedHeaders(setting string, headers []config.Header, reportError func(error)) []cachedHeader {
	var cached []cachedHeader
	for _, header := range headers {
		loadValue := func(string) (string, error) {
			value, err := header.GetValue()
			if err == nil {
				err = config.ValidateHeaderValue(value)
			}
			if err != nil {
				return "", &dialguard.BlockedError{Reason: fmt.Sprintf("`%s %s` cannot be read: %v", setting, header.Name, err)}
			}
			return value, nil
		}
		cached = append(cached, cachedHeader{http.CanonicalHeaderKey(header.Name), secretfile.NewCache(loadValue, reportError)})
	}
	return cached
}

// A headerTransport adds configured headers to a copy of each request. It runs below
// http.Client, so each redirect is matched again and inherits no header.
type headerTransport struct {
	selectHeaders func(*http.Request) []cachedHeader
	next          http.RoundTripper
}

func (t headerTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	headers := t.selectHeaders(r)
	if len(headers) == 0 {
		return t.next.RoundTrip(r)
	}
	outgoing := *r
	outgoing.Header = make(http.Header, len(r.Header)+len(headers))
	maps.Copy(outgoing.Header, r.Header)
	for _, header := range headers {
		value, err := header.value.Get()
		if err != nil {
			return nil, err
		}
		switch {
		case header.name == "Cookie":
			value = appendCookies(value, r.Header.Get("Cookie"))
		case header.name == "Authorization" && r.Header["Authorization"] != nil:
			continue // a client from an earlier configuration may still use Basic
		}
		outgoing.Header[header.name] = []string{value}
	}
	resp, err := t.next.RoundTrip(&outgoing)
	if err != nil {
		return nil, err
	}
	resp.Request = r
	for _, header := range headers {
		// A gateway that echoes request headers must not disclose the value to the agent.
		if slices.Contains(resp.Header[header.name], outgoing.Header[header.name][0]) {
			delete(resp.Header, header.name)
		}
	}
	return resp, nil
}

// appendCookies joins two Cookie headers. If both have a name, configured takes precedence.
func appendCookies(configured, session string) string {
	if session == "" {
		return configured
	}
	configuredNames := map[string]bool{}
	for pair := range strings.SplitSeq(configured, ";") {
		configuredNames[getCookieName(pair)] = true
	}
	pairs := []string{strings.TrimRight(configured, "; ")}
	for pair := range strings.SplitSeq(session, ";") {
		if !configuredNames[getCookieName(pair)] {
			pairs = append(pairs, strings.TrimSpace(pair))
		}
	}
	return strings.Join(pairs, "; ")
}

func getCookieName(pair string) string {
	name, _, _ := strings.Cut(pair, "=")
	return strings.TrimSpace(name)
}
