package vaultstore

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// standbyRetry gives up after about 3.5 s.
var standbyRetry = background.RetryPolicy{InitialDelay: 50 * time.Millisecond, MaxDelay: time.Second, MaxAttempts: 8}

// A statusHandler handles the statuses with which Vault declines a request without effect: a
// redirect, 412 and 429. Vault's client would treat a redirect that it does not follow as success.
type statusHandler struct {
	next             http.RoundTripper
	disableRedirects bool
}

func (h statusHandler) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := h.sendWithRetry(r)
	if err == nil && resp.StatusCode == http.StatusTemporaryRedirect && !h.disableRedirects {
		resp, err = h.followRedirect(r, resp)
	}
	switch {
	case err != nil:
		return nil, err
	case isRedirect(resp):
		resp.Body.Close()
		return nil, fmt.Errorf("Vault answered %d, a redirect that is not followed; use the address of the active node", resp.StatusCode) //nolint:staticcheck // Vault is a proper noun.
	case resp.StatusCode == http.StatusTooManyRequests:
		resp.Body.Close()
		return nil, fmt.Errorf("Vault answered 429: %w", &grantbroker.RateLimitError{RetryAfter: oauth.ParseRetryAfter(resp.Header)}) //nolint:staticcheck // Vault is a proper noun.
	}
	return resp, nil
}

func isRedirect(resp *http.Response) bool { return resp.StatusCode/100 == 3 }

// followRedirect repeats r, with its method and body, at the location that redirect names.
func (h statusHandler) followRedirect(r *http.Request, redirect *http.Response) (*http.Response, error) {
	redirect.Body.Close()
	location, err := redirect.Location()
	if err != nil {
		return nil, fmt.Errorf("following a redirect with status %d: %w", redirect.StatusCode, err)
	}
	if r.URL.Scheme == "https" && location.Scheme != "https" {
		return nil, fmt.Errorf("the redirect to %s is not followed, since it is not https", oauth.RedactURL(location.String()))
	}
	// A standby names the same API path at the active node. A gateway's sign-in page must get no token.
	if !strings.Contains(location.Path, "/v1/") || !strings.HasSuffix(r.URL.Path, location.Path) && !strings.HasSuffix(location.Path, r.URL.Path) {
		return nil, fmt.Errorf("the redirect to %s is not followed, since it has another path", oauth.RedactURL(location.String()))
	}
	redirected, err := cloneWithBody(r)
	if err != nil {
		return nil, err
	}
	redirected.URL, redirected.Host = location, ""
	return h.sendWithRetry(redirected)
}

// sendWithRetry repeats r after a 412, with which a standby says that it has not yet replicated the token.
func (h statusHandler) sendWithRetry(r *http.Request) (resp *http.Response, err error) {
	background.Retry(r.Context(), standbyRetry, func() bool {
		if resp != nil {
			resp.Body.Close()
			r, err = cloneWithBody(r)
		}
		if err == nil {
			resp, err = h.next.RoundTrip(r) //nolint:bodyclose // The next attempt or the caller closes it.
		}
		return err != nil || resp.StatusCode != http.StatusPreconditionFailed
	})
	if err != nil {
		return nil, err
	}
	return resp, nil
}

func cloneWithBody(r *http.Request) (clone *http.Request, err error) {
	clone = r.Clone(r.Context())
	if r.Body != nil {
		clone.Body, err = r.GetBody()
	}
	return clone, err
}
