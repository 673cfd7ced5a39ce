package oauth

import (
	"net/http"
	"strings"
)

// A Challenge is the WWW-Authenticate header of a 401 or 403 (RFC 6750 section 3,
// RFC 9728 section 5.1). Every field may be empty.
type Challenge struct {
	ResourceMetadata string
	Error            string
	Scopes           []string

	bearer, dpop bool // the schemes in the header
}

// IsDPoPOnly reports whether the resource accepts no bearer token (RFC 9449 section 7.2).
func (c Challenge) IsDPoPOnly() bool { return c.dpop && !c.bearer }

// IsInsufficientScope reports whether the resource requires more scopes.
func (c Challenge) IsInsufficientScope() bool {
	return strings.EqualFold(c.Error, "insufficient_scope")
}

// IsChallenge reports whether a reply rejects its request for lack of a valid token, or
// of scope. Besides a 401, that is a reply whose WWW-Authenticate names resource_metadata.
//
// Some gateways add that header to every reply, and a challenged request is sent again.
// So if tokenSent, a status that has a meaning of its own, or that leaves open whether
// the server acted, is a challenge only with error="invalid_token"; a 2xx never is.
func IsChallenge(status int, header http.Header, tokenSent bool) bool {
	if status == http.StatusUnauthorized {
		return true
	}
	if tokenSent && status < http.StatusMultipleChoices {
		return false
	}
	challenge := ParseChallenge(header)
	switch {
	case status == http.StatusForbidden && challenge.IsInsufficientScope():
		return true
	case challenge.ResourceMetadata == "":
		return false
	case !tokenSent, strings.EqualFold(challenge.Error, "invalid_token"):
		return true
	}
	switch status {
	case http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusRequestTimeout, http.StatusConflict,
		http.StatusRequestEntityTooLarge, http.StatusTooManyRequests:
		return false
	}
	return status < http.StatusInternalServerError
}

// ParseChallenge parses the WWW-Authenticate headers leniently. It accepts
// several challenges on a line, unquoted values and missing commas, and skips
// the schemes that are not OAuth's. The first value of a parameter is used.
func ParseChallenge(header http.Header) Challenge {
	var c Challenge
	for _, rest := range header.Values("Www-Authenticate") {
		isOAuthScheme := true
		for rest != "" {
			var name, value string
			name, rest = cutAny(strings.TrimLeft(rest, " \t,;"), " \t,;=")
			after, isParam := strings.CutPrefix(strings.TrimLeft(rest, " \t"), "=")
			if !isParam {
				bearer, dpop := strings.EqualFold(name, "Bearer"), strings.EqualFold(name, "DPoP")
				c.bearer = c.bearer || bearer
				c.dpop = c.dpop || dpop
				isOAuthScheme = bearer || dpop
				continue
			}
			value, rest = cutValue(strings.TrimLeft(after, " \t"))
			if isOAuthScheme {
				c.setParameter(strings.ToLower(name), value)
			}
		}
	}
	return c
}

func (c *Challenge) setParameter(name, value string) {
	switch {
	case name == "resource_metadata" && c.ResourceMetadata == "":
		c.ResourceMetadata = value
	case name == "error" && (c.Error == "" || value == CodeUseNonce):
		c.Error = value
	case name == "scope" && c.Scopes == nil:
		c.Scopes = ParseScopes(value)
	}
}

// cutValue takes a quoted string (RFC 9110 section 5.6.4) or an unquoted token.
func cutValue(s string) (value, rest string) {
	if s == "" || s[0] != '"' && s[0] != '\'' {
		return cutAny(s, " \t,")
	}
	var text strings.Builder
	for i := 1; i < len(s); i++ {
		if s[i] == s[0] {
			return text.String(), s[i+1:]
		}
		if s[i] == '\\' && i+1 < len(s) {
			i++
		}
		text.WriteByte(s[i])
	}
	return text.String(), ""
}

func cutAny(s, separators string) (before, rest string) {
	if i := strings.IndexAny(s, separators); i >= 0 {
		return s[:i], s[i:]
	}
	return s, ""
}
