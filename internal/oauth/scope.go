package oauth

import (
	"net/url"
	"slices"
	"strings"
)

const (
	maxScopes = 256 // Google's longest list has about a hundred
	// maxScopeQueryBytes leaves a connect link room within the 16 KiB of headers that Caddy accepts.
	maxScopeQueryBytes = 12 << 10
)

// ParseScopes splits on spaces (RFC 6749 section 3.3) and on commas (GitHub,
// Slack). It drops duplicates, and values that are not valid scope tokens.
func ParseScopes(texts ...string) []string {
	var scopes []string
	seen := map[string]bool{}
	for _, text := range texts {
		for scope := range strings.FieldsFuncSeq(text, func(r rune) bool { return r <= ' ' || r == ',' }) {
			if isScope(scope) && !seen[scope] {
				scopes = append(scopes, scope)
				seen[scope] = true
			}
		}
	}
	return scopes
}

func isScope(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r > '~' || r == '"' || r == '\\' })
}

// CheckScopes rejects a list that is too long to request. Requesting part of it would
// send the user through a consent that cannot help.
func CheckScopes(scopes []string) error {
	if size := len(url.QueryEscape(strings.Join(scopes, " "))); len(scopes) > maxScopes || size > maxScopeQueryBytes {
		return newError(KindRejected, "a list of %d scopes in %d bytes is over the limit of %d scopes or %d KiB", len(scopes), size, maxScopes, maxScopeQueryBytes>>10)
	}
	return nil
}

// ParseGrantedScopes is ParseScopes for a list that comes with a token. One that is too long
// is treated as absent, because a malformed field must not invalidate the token.
func ParseGrantedScopes(texts ...string) []string {
	if scopes := ParseScopes(texts...); CheckScopes(scopes) == nil {
		return scopes
	}
	return nil
}

// Union returns every scope in the lists, in order of first appearance.
func Union(lists ...[]string) []string { return ParseScopes(slices.Concat(lists...)...) }

// Difference returns the scopes that are not in excluded.
func Difference(scopes, excluded []string) []string {
	return slices.DeleteFunc(slices.Clone(scopes), func(s string) bool { return slices.Contains(excluded, s) })
}
