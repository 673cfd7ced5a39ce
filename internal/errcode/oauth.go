package errcode

import (
	"errors"

	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// ClientAdvice names the settings to check when the issuer rejects the client.
const ClientAdvice = "check `client_id`, `client_secret` and `client_auth`"

// FromOAuth classifies the error of a request to an issuer. It is either transient, or
// Misconfigured with advice appended. An error that is already classified is unchanged.
func FromOAuth(step string, err error, advice string) *Error {
	if classified, ok := errors.AsType[*Error](err); ok {
		return classified
	}
	requestErr := oauth.AsError(err)
	if oauth.IsTransient(err) {
		return NewIssuerUnavailable(step, requestErr.Detail, requestErr.RetryAfter)
	}
	if advice != "" {
		advice = "; " + advice
	}
	return New(Misconfigured, step, "%s%s", requestErr.Detail, advice)
}

// GetTokenAdvice names the settings that affect a rejected token request, if any does.
func GetTokenAdvice(err error) string {
	requestErr := oauth.AsError(err)
	switch {
	case requestErr.RedirectedTo != "":
		return "if you trust it, set `token_endpoint` to " + requestErr.RedirectedTo + ", with `issuer`, `authorization_endpoint` and, " +
			"if there is no `client_id`, `registration_endpoint`: together they replace the issuer's metadata"
	case requestErr.Kind == oauth.KindInvalidClient:
		return ClientAdvice
	case requestErr.RejectsResource():
		return "set `resource` to the one it expects, or `omit_resource` if it takes none"
	case requestErr.Code == "invalid_scope":
		return "check `scopes`, `max_scopes` and `scope_on_refresh`"
	}
	return ""
}
