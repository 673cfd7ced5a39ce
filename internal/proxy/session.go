package proxy

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"strings"
)

// A server need not bind a session to a user, so the sidecar does. The bound id, which the
// agent holds, is the server's id, a dot, and a MAC over the user, the upstream and that id.
// A stub session's MAC has another purpose, so that no server can issue an id that passes as
// one. A session that has cookies has their ciphertext in place of the MAC, authenticated
// with the same inputs.
const (
	sessionPurpose     = "session"
	stubSessionPurpose = "stand-in"
	cookiesPurpose     = "session-cookies"

	// signatureLength is the length of a MAC in base64. A ciphertext is longer, and ends with its MAC.
	signatureLength = 22

	// maxInitializeParamsBytes keeps a stub session's id within the header limits of servers and SDKs.
	maxInitializeParamsBytes = 4 << 10
)

// A session is a verified Mcp-Session-Id. It is zero for a request that has none.
type session struct {
	boundID string // as the agent holds it
	id      string // as the upstream or the stub server issued it
	isStub  bool

	cookies     string // the Cookie header that boundID carries
	cookieScope cookieScope
}

// getSignature returns the end of boundID, which is unique to the user, upstream and session.
func (s session) getSignature() string { return s.boundID[len(s.boundID)-signatureLength:] }

// parseSessionHeader verifies the request's session id, if it has one.
func (rc *requestContext) parseSessionHeader() (session, error) {
	values := rc.request.Header[sessionHeader]
	if len(values) == 0 || len(values) == 1 && values[0] == "" {
		return session{}, nil
	}
	if len(values) == 1 {
		if verified, ok := rc.verifySessionID(values[0]); ok {
			return verified, nil
		}
	}
	return session{}, newRequestError(reasonWrongSession, "the %s belongs to another user or upstream; make one MCP client for each user", sessionHeader)
}

// verifySessionID reports whether boundID was issued to this user for this upstream.
func (rc *requestContext) verifySessionID(boundID string) (session, bool) {
	id, suffix, hasSuffix := strings.CutLast(boundID, ".")
	if !hasSuffix || id == "" {
		return session{}, false
	}
	if len(suffix) > signatureLength {
		plaintext, ok := rc.signer.DecryptText(suffix, cookiesPurpose, rc.caller.User, rc.route.Name(), id)
		scope, cookies := decodeCookies(plaintext)
		return session{boundID: boundID, id: id, cookies: cookies, cookieScope: scope}, ok
	}
	for _, purpose := range [...]string{sessionPurpose, stubSessionPurpose} {
		if rc.signer.Verify(suffix, purpose, rc.caller.User, rc.route.Name(), id) {
			return session{boundID: boundID, id: id, isStub: purpose == stubSessionPurpose}, true
		}
	}
	return rc.verifyLocalSessionID(boundID)
}

// verifyLocalSessionID reports whether boundID is a stub session of this user and upstream that has the local signature.
func (rc *requestContext) verifyLocalSessionID(boundID string) (session, bool) {
	id, signature, _ := strings.CutLast(boundID, ".")
	if !rc.Shared.localSigner.Verify(signature, stubSessionPurpose, rc.caller.User, rc.route.Name(), id) {
		return session{}, false
	}
	return session{boundID: boundID, id: id, isStub: true}, true
}

// bindSessionID returns the bound id for the upstream's id. setCookies are the Set-Cookie
// headers of the response that has id, to a call with consentID.
func (rc *requestContext) bindSessionID(id, consentID string, setCookies []string) string {
	if id == "" {
		return ""
	}
	if rc.session.isStub || id == rc.session.id {
		return rc.session.boundID
	}
	cookies := mergeCookies(rc.getSessionCookies(consentID), setCookies, rc.route.URL())
	if cookies == "" {
		return rc.signSessionID(sessionPurpose, id)
	}
	plaintext := encodeCookies(rc.getCookieScope(consentID), cookies)
	return id + "." + rc.signer.EncryptText(plaintext, cookiesPurpose, rc.caller.User, rc.route.Name(), id)
}

func (rc *requestContext) signSessionID(purpose, id string) string {
	return id + "." + cmp.Or(rc.signer, rc.Shared.localSigner).Sign(purpose, rc.caller.User, rc.route.Name(), id)
}

// newStubSessionID returns a bound id that carries params, so that any replica can later
// open an upstream session with them.
func (rc *requestContext) newStubSessionID(params initializeParams) (string, error) {
	encoded, err := json.Marshal(params)
	if err != nil || len(encoded) > maxInitializeParamsBytes {
		return "", newRequestError(reasonTooLarge, "the clientInfo and capabilities of initialize are over the limit of %d bytes", maxInitializeParamsBytes)
	}
	return rc.signSessionID(stubSessionPurpose, rand.Text()+"."+base64.RawURLEncoding.EncodeToString(encoded)), nil
}

// decodeInitializeParams returns the params that a stub session's id carries.
func (s session) decodeInitializeParams() (json.RawMessage, error) {
	_, encoded, _ := strings.Cut(s.id, ".")
	return base64.RawURLEncoding.DecodeString(encoded)
}
