package outbound

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/config"
	"github.com/mcpsidecar/mcp-sidecar/internal/contentcoding"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/httptransport"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// minRedactedSettingBytes keeps a short value of a header or a query, such as "1", from being
// redacted wherever it occurs.
const minRedactedSettingBytes = 8

// An AuthorizedTransport sends requests with one credential. It never refreshes the credential, and
// records no rejection.
type AuthorizedTransport struct {
	cfg       *config.Resolved
	next      http.RoundTripper
	nonce     *oauth.NonceCache
	authorize func(*http.Request) error
	token     string
}

// NewAuthorizedTransport takes the function that adds token to a request. token is empty for an open server.
func NewAuthorizedTransport(cfg *config.Resolved, next http.RoundTripper, nonce *oauth.NonceCache, authorize func(*http.Request) error, token string) *AuthorizedTransport {
	return &AuthorizedTransport{cfg, next, nonce, authorize, token}
}

// RoundTrip sends req to the upstream's URL, whatever its own URL is, and decodes the response.
// It resends req once if the server asks for a DPoP nonce. Its errors contain no remote text.
func (t *AuthorizedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := t.sendRequest(req)
	if err != nil || !isNonceChallenge(resp) {
		return resp, err
	}
	resp.Body.Close()
	retry := req.Clone(req.Context())
	if req.GetBody != nil {
		retry.Body, err = req.GetBody()
		if err != nil {
			return nil, err
		}
	}
	return t.sendRequest(retry)
}

func isNonceChallenge(resp *http.Response) bool {
	return oauth.IsChallenge(resp.StatusCode, resp.Header, true) && oauth.ParseChallenge(resp.Header).Error == oauth.CodeUseNonce
}

func (t *AuthorizedTransport) sendRequest(req *http.Request) (*http.Response, error) {
	cfg := t.cfg
	outgoing := req.Clone(req.Context())
	outgoing.URL, outgoing.Host = cfg.ParsedURL, ""
	outgoing.Header.Set("User-Agent", oauth.UserAgent)
	contentcoding.RequestIdentity(outgoing.Header)
	if t.token != "" {
		if err := t.authorize(outgoing); err != nil {
			return nil, err
		}
	}
	resp, err := t.next.RoundTrip(outgoing)
	if err != nil {
		// net/http quotes a malformed response in its error, so the cause is omitted.
		return nil, errcode.New(errcode.UpstreamUnavailable, errcode.StepCall, "%s %s", oauth.RedactURL(cfg.URL), httptransport.DescribeTransportError(err))
	}
	t.nonce.Set(oauth.GetNonce(resp.Header))
	contentcoding.DecodeResponse(resp)
	return resp, nil
}

// RedactSecrets returns text from the server without the secrets that it was sent: the
// credential, and the values in the configured headers and in the URL's query.
func (t *AuthorizedTransport) RedactSecrets(text string) string {
	for _, secret := range t.listSecrets() {
		text = strings.ReplaceAll(text, secret, oauth.Secret(secret).String())
	}
	return text
}

// listSecrets returns the longest first, since one secret may contain another.
func (t *AuthorizedTransport) listSecrets() (secrets []string) {
	cfg := t.cfg
	for _, header := range cfg.Headers {
		value, _ := header.GetValue() // a value that cannot be read is not sent
		secrets = append(secrets, value)
		// The server may echo only the token after a scheme, or the value of one cookie.
		secrets = append(secrets, strings.FieldsFunc(value, func(r rune) bool { return strings.ContainsRune(" ;=", r) })...)
	}
	for _, values := range cfg.ParsedURL.Query() {
		secrets = append(secrets, values...)
	}
	secrets = slices.DeleteFunc(secrets, func(secret string) bool { return len(secret) < minRedactedSettingBytes })
	if t.token != "" {
		secrets = append(secrets, t.token)
	}
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	return secrets
}
