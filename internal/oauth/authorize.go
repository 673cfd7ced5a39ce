package oauth

import (
	"context"
	"maps"
	"net/url"
	"regexp"
	"strings"

	"golang.org/x/oauth2"
)

// An AuthorizationRequest is the request that a browser carries to the issuer (RFC 6749
// section 4.1.1), with PKCE S256 (RFC 7636) and a resource (RFC 8707).
type AuthorizationRequest struct {
	ClientID    string
	RedirectURI string
	State       string
	Verifier    Secret
	Resource    string // omitted if empty
	Scopes      []string
	Extra       url.Values // cannot override the other fields
}

// NewVerifier returns a fresh PKCE verifier.
func NewVerifier() Secret { return Secret(oauth2.GenerateVerifier()) }

// BuildURL returns the request at endpoint, whose own query is kept.
func (a AuthorizationRequest) BuildURL(endpoint url.URL) string {
	return addQuery(endpoint, a.buildParams())
}

func (a AuthorizationRequest) buildParams() url.Values {
	params := url.Values{}
	maps.Copy(params, a.Extra)
	params.Set("response_type", "code")
	params.Set("client_id", a.ClientID)
	params.Set("redirect_uri", a.RedirectURI)
	params.Set("state", a.State)
	params.Set("code_challenge", oauth2.S256ChallengeFromVerifier(string(a.Verifier)))
	params.Set("code_challenge_method", "S256")
	setIfNotEmpty(params, "resource", a.Resource)
	setIfNotEmpty(params, "scope", strings.Join(a.Scopes, " "))
	return params
}

func addQuery(endpoint url.URL, params url.Values) string {
	query := endpoint.Query()
	maps.Copy(query, params)
	endpoint.RawQuery = query.Encode()
	return endpoint.String()
}

// PushAuthorization sends a to pushEndpoint (RFC 9126), and returns the URL at
// authorizationEndpoint that refers to it.
func (c HTTPClient) PushAuthorization(ctx context.Context, pushEndpoint string, authorizationEndpoint url.URL, client Client, a AuthorizationRequest) (string, error) {
	params := authorizationEndpoint.Query() // the issuer ignores what only the browser carries
	maps.Copy(params, a.buildParams())
	req, err := newFormRequest(ctx, pushEndpoint, client, params)
	if err != nil {
		return "", err
	}
	r, err := c.sendRequest(req)
	if err != nil {
		return "", err
	}
	pushed, isObject := decodeObject[struct {
		RequestURI string `json:"request_uri"`
	}](r.body)
	if !r.isSuccess() || !isObject || pushed.RequestURI == "" {
		return "", parseTokenReply(r.body).classifyError(pushEndpoint, r)
	}
	return addQuery(authorizationEndpoint, url.Values{"client_id": {a.ClientID}, "request_uri": {pushed.RequestURI}}), nil
}

// CheckIss applies RFC 9207 section 2.4 to a callback. The comparison is exact.
func CheckIss(callback url.Values, issuer string, isRequired bool) error {
	iss := callback["iss"]
	switch {
	case len(iss) == 0 && isRequired:
		return newError(KindRejected, "the callback has no iss parameter, although the metadata of %s declares it", Quote(issuer))
	case len(iss) > 1, len(iss) == 1 && iss[0] != issuer:
		return newError(KindRejected, "the callback's iss is %s, but the request went to %s", Quote(strings.Join(iss, " and ")), Quote(issuer))
	}
	return nil
}

var (
	// LinkedIn and others have codes of their own for a user who cancels.
	declinedPattern = regexp.MustCompile(`^(access_denied|(user|login|consent|auth[a-z]*)_(cancell?ed|denied|declined|rejected)[a-z_]*|cancell?ed)$`)
	// These depend on the user's session at the issuer, so another attempt may succeed.
	interactionPattern = regexp.MustCompile(`^(login|interaction|consent|account_selection)_required$`)
)

// ReadCallbackError returns nil for a callback that has a code to redeem, and otherwise its
// error (RFC 6749 section 4.1.2.1).
func ReadCallbackError(callback url.Values) *Error {
	if !callback.Has("error") && callback.Get("code") != "" {
		return nil
	}
	code := normalizeErrorCode(callback.Get("error"))
	e := &Error{Kind: KindRejected, Code: redactErrorCode(code), Mentions: findMentions(code + " " + callback.Get("error_description"))}
	e.Detail = "the issuer answered " + Quote(e.Code)
	if e.Code == codeUnrecognized {
		e.Detail = "the issuer answered with an unrecognized error code"
	}
	switch {
	case code == "":
		e.Kind, e.Detail = KindTransient, "the callback has neither a code nor a readable error"
	case declinedPattern.MatchString(code):
		e.Kind = KindAccessDenied
	case transientPattern.MatchString(code), throttledPattern.MatchString(code), interactionPattern.MatchString(code):
		e.Kind = KindTransient
	case invalidClientPattern.MatchString(code):
		e.Kind = KindInvalidClient
	}
	return e
}

func setIfNotEmpty(values url.Values, name, value string) {
	if value != "" {
		values.Set(name, value)
	}
}
