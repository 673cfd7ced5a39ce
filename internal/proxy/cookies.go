package proxy

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

// A load balancer keeps a session on one backend with a cookie. The cookies that come
// with a session's id are encrypted into the id that the agent holds, so every replica
// has them. That id cannot change, because SDKs end a session whose id does. So a replica
// keeps later changes in memory.
//
// A cookie can also be a login that the server issued in exchange for a token. So one that
// was received on a call with a token is sent only with tokens of the same consent. One
// that was received without a token is sent on every call of its session.

const (
	// maxCookieBytes keeps a session id within the header limits of servers and SDKs.
	maxCookieBytes = 4 << 10
	// maxCookieJars bounds the sessions with changed cookies. An evicted one reverts to those in its id.
	maxCookieJars = 10_000
)

// A cookieJar holds the cookies of one upstream session.
type cookieJar struct {
	mu        sync.Mutex // guards header and consentID
	header    string     // the value of the Cookie header
	consentID string     // empty until a call with a token changes header
}

// getHeader returns the Cookie header for a call with consentID. It returns false if the
// cookies belong to another consent.
func (j *cookieJar) getHeader(consentID string) (string, bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.consentID != "" && j.consentID != consentID {
		return "", false
	}
	return j.header, true
}

// storeCookies ignores setCookies if the jar belongs to another consent than consentID.
func (j *cookieJar) storeCookies(consentID string, setCookies []string, target *url.URL) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.consentID != "" && j.consentID != consentID {
		return
	}
	merged := mergeCookies(j.header, setCookies, target)
	if merged != j.header {
		j.header, j.consentID = merged, consentID
	}
}

// A cookieScope identifies the calls of a session that its cookies are sent with.
type cookieScope struct {
	origin    string // of the upstream, whose URL can change during a session
	consentID string // empty for cookies that were received without a token
}

type cookieJarKey struct {
	sessionSignature string
	scope            cookieScope
}

// A cookieJarCache holds the jars of the sessions whose cookies changed after initialize.
type cookieJarCache struct {
	cache   *otter.Cache[cookieJarKey, *cookieJar]
	hasJars atomic.Bool // lets calls skip the lookup until a jar exists
}

func newCookieJarCache() *cookieJarCache {
	return &cookieJarCache{cache: otter.Must(&otter.Options[cookieJarKey, *cookieJar]{MaximumSize: maxCookieJars})}
}

func (rc *requestContext) getCookieScope(consentID string) cookieScope {
	return cookieScope{origin: rc.route.origin, consentID: consentID}
}

// formatOrigin returns the origin of target (RFC 6454), without a default port.
func formatOrigin(target *url.URL) string {
	defaultPort := ":443"
	if target.Scheme == "http" {
		defaultPort = ":80"
	}
	return target.Scheme + "://" + strings.TrimSuffix(strings.ToLower(target.Host), defaultPort)
}

// getCookies returns the Cookie header for outgoing, or "". The only error is errBridgeConsentChanged.
func (rc *requestContext) getCookies(outgoing upstreamRequest, consentID string) (string, error) {
	if outgoing.cookieJar == nil {
		return rc.getSessionCookies(consentID), nil
	}
	header, ok := outgoing.cookieJar.getHeader(consentID)
	if !ok {
		return "", errBridgeConsentChanged
	}
	return header, nil
}

// getSessionCookies returns the Cookie header for a call with consentID in a session that is
// not bridged. If that consent has no cookies, it returns those received without a token.
func (rc *requestContext) getSessionCookies(consentID string) string {
	if rc.session.id == "" {
		return ""
	}
	scope := rc.getCookieScope(consentID)
	if rc.Shared.cookieJars.hasJars.Load() {
		jar, ok := rc.Shared.cookieJars.cache.GetIfPresent(cookieJarKey{rc.session.getSignature(), scope})
		if ok {
			header, _ := jar.getHeader(consentID) // the key includes consentID
			return header
		}
	}
	switch {
	case rc.session.cookieScope == scope:
		return rc.session.cookies
	case consentID != "":
		return rc.getSessionCookies("")
	}
	return ""
}

// reloadIfConsentDiffers reloads the credential of call if the cookies in the session's id belong
// to another consent, which may be newer than this replica's cache. A jar records that the
// consent was checked, so a session that outlives its consent does not read the store on every call.
func (rc *requestContext) reloadIfConsentDiffers(ctx context.Context, call *grantbroker.Call) {
	sessionConsentID := rc.session.cookieScope.consentID
	if sessionConsentID == "" || sessionConsentID == call.GetConsentID() {
		return
	}
	_, isChecked := rc.Shared.cookieJars.cache.GetIfPresent(cookieJarKey{rc.session.getSignature(), rc.getCookieScope(call.GetConsentID())})
	if isChecked {
		return
	}
	_ = call.Reload(ctx) // after an error, the cached credential is sent without those cookies
	if sessionConsentID != call.GetConsentID() {
		rc.getOrCreateCookieJar(call.GetConsentID())
	}
}

func (rc *requestContext) getOrCreateCookieJar(consentID string) *cookieJar {
	jars := rc.Shared.cookieJars
	key := cookieJarKey{strings.Clone(rc.session.getSignature()), rc.getCookieScope(consentID)}
	jar, _ := jars.cache.SetIfAbsent(key, &cookieJar{header: rc.getSessionCookies(consentID)})
	jars.hasJars.Store(true)
	return jar
}

// storeCookies applies the Set-Cookie headers of the response to outgoing to its session.
func (rc *requestContext) storeCookies(outgoing upstreamRequest, consentID string, header http.Header) {
	setCookies, jar := header["Set-Cookie"], outgoing.cookieJar
	if setCookies == nil || jar == nil && outgoing.sessionID == "" {
		return
	}
	if jar == nil {
		jar = rc.getOrCreateCookieJar(consentID)
	}
	jar.storeCookies(consentID, setCookies, rc.route.URL())
}

// encodeCookies returns the plaintext that a session id carries. No field contains a line break.
func encodeCookies(scope cookieScope, header string) string {
	return scope.origin + "\n" + scope.consentID + "\n" + header
}

// decodeCookies reverses encodeCookies. For any other plaintext, header is empty.
func decodeCookies(plaintext string) (scope cookieScope, header string) {
	scope.origin, plaintext, _ = strings.Cut(plaintext, "\n")
	scope.consentID, header, _ = strings.Cut(plaintext, "\n")
	return scope, header
}

// mergeCookies returns the Cookie header that results from applying setCookies, received
// from target, to header. Over maxCookieBytes it drops the largest cookies, since those
// of load balancers are small. A cookie that was valid when it was set never expires:
// the session needs it, and its renewal may have reached another replica.
func mergeCookies(header string, setCookies []string, target *url.URL) string {
	const separator = "; "
	var pairs []string
	if header != "" {
		pairs = strings.Split(header, separator)
	}
	for _, line := range setCookies {
		cookie, ok := parseSetCookie(line, time.Now())
		if !ok || !cookie.matchesTarget(target) {
			continue
		}
		pairs = slices.DeleteFunc(pairs, func(pair string) bool { return strings.HasPrefix(pair, cookie.name+"=") })
		if cookie.isExpired {
			continue
		}
		pairs = append(pairs, cookie.name+"="+cookie.value)
		for len(strings.Join(pairs, separator)) > maxCookieBytes {
			largest := slices.MaxFunc(pairs, func(a, b string) int { return cmp.Compare(len(a), len(b)) })
			pairs = slices.DeleteFunc(pairs, func(pair string) bool { return pair == largest })
		}
	}
	return strings.Join(pairs, separator)
}
