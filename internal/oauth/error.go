package oauth

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// A Kind classifies the error of a request.
type Kind int

// The kinds of failure.
const (
	KindTransient      Kind = iota // the request had no effect, and can be retried
	KindUnknownOutcome             // the server may have acted on the request
	KindRejected                   // the request will fail again unless it is changed
	KindInvalidGrant               // the issuer has expired or revoked the grant
	KindInvalidClient              // the issuer does not accept the client
	KindNotFound                   // no such document is published
	KindAccessDenied               // the user did not grant access
)

// An Error is a failed request. Its text is safe to log and to show.
type Error struct {
	Kind       Kind
	Code       string // the OAuth error code, if any; "unrecognized" if it could contain a secret
	Status     int    // the HTTP status, if there was a reply
	RetryAfter time.Duration
	Detail     string
	// RedirectedTo is set, redacted and quoted, if the endpoint answered with a redirect.
	RedirectedTo string
	// Mentions summarizes the issuer's error text, which is never kept.
	Mentions Mentions

	tooLarge bool
}

// Mentions records which parts of a request an error reply mentions.
type Mentions struct{ Scope, OfflineAccess, AuthMethod, RefreshToken, GrantType bool }

var (
	authMethodPattern = regexp.MustCompile(`auth(entication)?.?method|public.client|confidential`)
	grantTypePattern  = regexp.MustCompile(`grant.?type|not (allowed|authori[sz]ed|permitted|enabled)`)
)

func findMentions(text string) Mentions {
	text = strings.ToLower(text)
	return Mentions{
		Scope:         strings.Contains(text, "scope"),
		OfflineAccess: strings.Contains(text, "offline"),
		AuthMethod:    authMethodPattern.MatchString(text),
		GrantType:     grantTypePattern.MatchString(text),
		RefreshToken:  strings.Contains(text, "refresh_token") || strings.Contains(text, "refresh token"),
	}
}

// RejectsClient reports whether the issuer says that it cannot authenticate the client.
// With a status other than 401, unauthorized_client may be about the grant.
func (e *Error) RejectsClient() bool {
	return e.Kind == KindInvalidClient && (e.Code != codeUnauthorizedClient || e.Status == http.StatusUnauthorized)
}

// RejectsResource reports whether the issuer rejects the resource parameter (RFC 8707).
func (e *Error) RejectsResource() bool {
	return e.Code == "invalid_target" || e.Code == "invalid_resource"
}

// IsTransient reports whether err is a fault of the remote party rather than a rejection of the request.
func IsTransient(err error) bool {
	return err != nil && (AsError(err).Kind == KindTransient || AsError(err).Kind == KindUnknownOutcome)
}

func (e *Error) Error() string { return e.Detail }

// AsError returns the Error in err. Any other error is local, and is classified as KindRejected.
func AsError(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	return &Error{Kind: KindRejected, Detail: err.Error()}
}

func newError(kind Kind, format string, args ...any) *Error {
	return &Error{Kind: kind, Detail: fmt.Sprintf(format, args...)}
}

// Quote truncates and quotes remote text for a message.
func Quote(text string) string {
	const maxBytes = 200
	if len(text) > maxBytes {
		return strconv.Quote(text[:maxBytes]) + "…"
	}
	return strconv.Quote(text)
}

// A Secret is a token, code or password. It is redacted when formatted.
type Secret string

func (Secret) String() string { return "[hidden]" }

// GoString hides the secret from %#v too.
func (s Secret) GoString() string { return s.String() }

// IsEndpointMissing reports whether err suggests that the endpoint has moved. The request had no effect.
func IsEndpointMissing(err error) bool {
	e, ok := errors.AsType[*Error](err)
	if !ok || e.Kind != KindTransient && e.Kind != KindRejected {
		return false
	}
	isUnreachable := e.Kind == KindTransient && e.Status == 0 && e.Code == ""
	return isUnreachable || e.Status/100 == 3 || e.Status == http.StatusNotFound || e.Status == http.StatusMethodNotAllowed || e.Status == http.StatusGone
}
