package oauth

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// codeUnrecognized replaces an error code that has a word outside errorCodeWords.
const codeUnrecognized = "unrecognized"

var errorCodePattern = regexp.MustCompile(`^[a-zA-Z][a-zA-Z_. -]{0,47}$`)

// errorCodeWords are the words of the error codes in the OAuth and OpenID Connect
// specifications, and of those that large issuers add.
var errorCodeWords = strings.Fields(`
	access account admin allowed already app application approval assertion auth authentication authorization authorize authorized
	bad blocked canceled cancelled challenge client code consent credentials declined deleted denied details device disabled
	disallowed down dpop email enabled endpoint enforced error exceeded exchange expired failed fatal forbidden found gateway grant
	id inactive incorrect insufficient interaction internal invalid invalidated issuer key limit limited login malformed many
	metadata method mfa mismatch missing no nonce not oauth object org parameter payload pending permission pkce policy proof
	rate ratelimited redirect refresh registration rejected request requests required requirements resource response reused revoked
	scope scopes secret selection server service session signature slow software state statement subject supported suspended
	target team temporarily tenant throttled timeout token too type unapproved unauthenticated unauthorized unavailable unknown
	unmet unsupported unverified uri url use used user useragent verification verifier`)

// normalizeErrorCode returns text in lower snake case, or "" if it does not have the syntax
// of an error code. The result is for classification only: see redactErrorCode.
func normalizeErrorCode(text string) string {
	if !errorCodePattern.MatchString(text) {
		return ""
	}
	return strings.NewReplacer(" ", "_", "-", "_").Replace(strings.ToLower(text))
}

// redactErrorCode returns a normalized code only if it consists of errorCodeWords. Some
// issuers and gateways echo the request in their errors, and a secret can have the syntax
// of a code. An allowlist also covers the secrets that a transport adds to the request.
func redactErrorCode(code string) string {
	for word := range strings.FieldsFuncSeq(code, func(r rune) bool { return r == '_' || r == '.' }) {
		if !slices.Contains(errorCodeWords, word) {
			return codeUnrecognized
		}
	}
	return code
}

// describeErrorReply takes a code from redactErrorCode.
func describeErrorReply(endpoint string, status int, code string) string {
	switch code {
	case "":
		code = "with no OAuth reply"
	case codeUnrecognized:
		code = "with an unrecognized error code"
	}
	return fmt.Sprintf("%s answered %d %s", RedactURL(endpoint), status, code)
}
