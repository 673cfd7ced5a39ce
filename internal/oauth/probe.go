package oauth

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// probeBody has no effect on any server. It is never a tool call, and opens no session.
const probeBody = `{"jsonrpc":"2.0","id":0,"method":"tools/list"}`

// legacyStreamTimeout bounds the wait for the first event of an HTTP+SSE server.
const legacyStreamTimeout = 3 * time.Second

// A ProbeResult is the status and headers of the reply to a probe.
type ProbeResult struct {
	Status int
	Header http.Header
	// Challenge is nil if the reply is not one.
	Challenge *Challenge
}

// SendProbe sends the MCP endpoint a request without side effects. authorize adds a credential to it, or is
// nil. A redirect, and a server that does not speak Streamable HTTP, are errors.
func (c HTTPClient) SendProbe(ctx context.Context, endpoint *url.URL, authorize func(*http.Request) error) (ProbeResult, error) {
	req, err := newProbeRequest(ctx, http.MethodPost, endpoint, strings.NewReader(probeBody), authorize)
	if err != nil {
		return ProbeResult{}, err
	}
	resp, err := c.openResponse(req)
	if err != nil {
		return ProbeResult{}, err
	}
	defer resp.Body.Close()
	status := resp.StatusCode
	result := ProbeResult{Status: status, Header: resp.Header}
	if IsChallenge(status, resp.Header, authorize != nil) {
		result.Challenge = new(ParseChallenge(resp.Header))
		return result, nil
	}
	if (httpReply{status: status}).hasTransientStatus() {
		return result, newError(KindTransient, "%s answered %d", RedactURL(endpoint.String()), status)
	}
	if c.isLegacyTransport(ctx, endpoint, status, authorize) {
		return result, newError(KindRejected, "%s answered %d to a POST, so it does not speak Streamable HTTP; if it has only the deprecated HTTP+SSE transport, "+
			"use its Streamable HTTP URL (often /mcp), or put a bridge such as mcp-proxy or supergateway in front of it", RedactURL(endpoint.String()), status)
	}
	return result, CheckRedirect(resp)
}

func newProbeRequest(ctx context.Context, method string, endpoint *url.URL, body io.Reader, authorize func(*http.Request) error) (*http.Request, error) {
	req, err := newRequest(ctx, method, endpoint.String(), "application/json", body)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", "application/json, text/event-stream")
	req.Header.Set("User-Agent", UserAgent)
	if authorize == nil {
		return req, nil
	}
	return req, authorize(req)
}

// isLegacyTransport reports whether an endpoint that answered a POST with postStatus has only
// HTTP+SSE. A 400 or 404 can also mean that the POST lacks a session, so a GET decides.
func (c HTTPClient) isLegacyTransport(ctx context.Context, endpoint *url.URL, postStatus int, authorize func(*http.Request) error) bool {
	if postStatus != http.StatusBadRequest && postStatus != http.StatusNotFound {
		return postStatus == http.StatusMethodNotAllowed
	}
	ctx, cancel := context.WithTimeout(ctx, legacyStreamTimeout)
	defer cancel()
	req, err := newProbeRequest(ctx, http.MethodGet, endpoint, nil, authorize)
	if err != nil {
		return false
	}
	resp, err := c.Transport.RoundTrip(req) // not openResponse, which follows a GET's redirects
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	if postStatus == http.StatusNotFound && resp.StatusCode == http.StatusUnauthorized {
		return true // only GET has a route
	}
	lines := bufio.NewScanner(io.LimitReader(resp.Body, maxReplyBytes))
	for lines.Scan() {
		if name, isEvent := strings.CutPrefix(lines.Text(), "event:"); isEvent {
			return strings.TrimSpace(name) == "endpoint"
		}
	}
	return false
}

// CheckRedirect rejects an MCP server's redirect, which no token may follow.
func CheckRedirect(resp *http.Response) error {
	if resp.StatusCode/100 != 3 {
		return nil
	}
	location, err := resp.Location()
	if err != nil {
		return nil //nolint:nilerr // With no Location there is nothing to follow.
	}
	return newError(KindRejected, "%s redirects to %s, and tokens follow no redirect; if that is the server, make it the `upstream` URL",
		RedactURL(resp.Request.URL.String()), RedactURL(location.String()))
}
