package grantbroker

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/metrics"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/scopes"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// maxResends allows for a missing cached token, a stale one, and then the refresh.
const maxResends = 3

// A Caller is the user whom a call is made for.
type Caller struct {
	// User is opaque, and compared exactly.
	User string
	// Subject is the user's verified JWT, for a grant that exchanges it. It is never
	// stored or forwarded. IssuedAt is its iat.
	Subject  string
	IssuedAt time.Time
}

// A Call is one request to an upstream, with its resends. Call Authorize for each send, then
// report the reply to Accepted, Failed, Unauthorized or Forbidden. If one of the last two
// returns nil, send again. They do so a bounded number of times, and for at most one refresh.
// A Call is not safe for concurrent use.
type Call struct {
	upstream  *Upstream
	caller    Caller
	startedAt time.Time
	sentAt    time.Time
	deadline  time.Time // of waits for the broker; extended by the upstream's own time

	credential  credential
	resendCount int
	nonce       string // from a DPoP challenge to the last send, if there was one
}

// Call gets the caller's token. A warm call contacts neither the store nor the issuer. A user
// who is not connected gets a call with no token, since the server may be open, unless
// RequireConsent is set. The error is an [*Error].
func (u *Upstream) Call(ctx context.Context, caller Caller) (*Call, error) {
	if caller.User == "" && u.NeedsUser() {
		return nil, errcode.New(NoUser, errcode.StepCall, "the call names no user")
	}
	now := time.Now()
	c := &Call{upstream: u, caller: caller, startedAt: now, deadline: now.Add(u.getCallTimeout())}
	loaded, err := u.source.load(ctx, c, time.Time{})
	if errors.Is(err, errGrantEnded) || err == nil && loaded.entry == nil && u.cfg.RequireConsent {
		loaded, err = c.reloadCredential(ctx)
	}
	if err != nil {
		return nil, err
	}
	c.credential = loaded
	return c, nil
}

// Reload replaces the cached credential with the stored one, for a caller that has evidence of
// a newer consent. It must precede the first send. After an error, the credential is unchanged.
func (c *Call) Reload(ctx context.Context) error { return c.setCredential(c.reloadCredential(ctx)) }

// reloadCredential consults the change feed, since the user may just have consented on another replica.
func (c *Call) reloadCredential(ctx context.Context) (credential, error) {
	ctx, cancel := context.WithDeadline(ctx, c.deadline)
	defer cancel()
	loaded, err := c.upstream.source.load(ctx, c, c.getMinReadTime(ctx))
	if err == nil && loaded.entry == nil && c.upstream.cfg.RequireConsent {
		return c.discoverCredential(ctx, nil)
	}
	return loaded, err
}

// getMinReadTime returns the time before which a read may have missed a consent of the caller's.
func (c *Call) getMinReadTime(ctx context.Context) time.Time {
	return c.upstream.grants.GetMinReadTime(ctx, c.caller.User, c.startedAt)
}

// getLoadTime saves a clock read for a call's first load, where since is zero.
func (c *Call) getLoadTime(since time.Time) time.Time {
	if since.IsZero() {
		return c.startedAt
	}
	return time.Now()
}

// HasToken reports whether Authorize adds a credential.
func (c *Call) HasToken() bool { return c.credential.entry != nil }

// GetConsentID returns an opaque id of the consent or personal key that the call's credential
// comes from, or "" if the call has none. It is equal on all replicas and across refreshes,
// and differs after each new consent. A grant that needs no consent has a constant id.
func (c *Call) GetConsentID() string {
	if !c.HasToken() {
		return ""
	}
	if c.credential.entry.Automatic {
		return cmp.Or(c.credential.grantID.Audience, string(c.upstream.cfg.Grant)) // a shared key has no audience
	}
	return c.credential.entry.ConsentID
}

func (c *Call) usesDPoP() bool { return c.HasToken() && c.credential.entry.GetProofSigner != nil }

// Authorize adds the token, if there is one, to a request for the upstream's URL.
func (c *Call) Authorize(req *http.Request) error {
	c.sentAt = time.Now()
	if !c.HasToken() {
		return nil
	}
	return c.upstream.source.authorize(req, c.credential.entry, c.nonce)
}

// Accepted reports any reply but a challenge, with its headers.
func (c *Call) Accepted(header http.Header) {
	c.credential.permit.Release()
	c.countRetry(metrics.RetryAccepted)
	if c.usesDPoP() {
		c.upstream.serverNonce.Set(oauth.GetNonce(header))
	}
	if c.HasToken() && c.credential.entry.IsTokenRejected() {
		c.upstream.clearRejection(c.credential)
	}
}

// Failed reports a send that got no reply.
func (c *Call) Failed() {
	c.credential.permit.Release()
	c.countRetry(metrics.RetryFailed)
}

func (c *Call) countRetry(outcome metrics.RetryOutcome) {
	if c.resendCount > 0 {
		c.upstream.metrics.CountRetry(outcome)
	}
}

// Unauthorized reports a 401 or another challenge, with its headers.
func (c *Call) Unauthorized(ctx context.Context, header http.Header) error {
	challenge := oauth.ParseChallenge(header)
	if challenge.Error == oauth.CodeUseNonce && c.usesDPoP() {
		return c.handleNonceChallenge(oauth.GetNonce(header))
	}
	latency := c.prepareResend(metrics.RetryRejected)
	ctx, cancel := context.WithDeadline(ctx, c.deadline)
	defer cancel()
	if !c.HasToken() {
		return c.setCredential(c.discoverCredential(ctx, &challenge))
	}
	replacement, err := c.upstream.source.replace(ctx, c, challenge, latency)
	if errors.Is(err, errIssuerChanged) {
		replacement, err = c.discoverCredential(ctx, &challenge)
	}
	return c.setCredential(replacement, err)
}

// handleNonceChallenge allows one resend, which counts as neither the refresh nor the retry.
func (c *Call) handleNonceChallenge(nonce string) error {
	c.deadline = c.deadline.Add(time.Since(c.sentAt))
	if c.nonce != "" || nonce == "" {
		c.Failed()
		return errcode.New(UpstreamUnavailable, errcode.StepCall, "the server asks for a DPoP nonce, and gives none that it accepts")
	}
	c.nonce = nonce
	c.upstream.serverNonce.Set(nonce)
	return nil
}

// Forbidden reports a challenge of insufficient_scope. tool is the tool that was called, if
// one was. No refresh can help, so none is made.
func (c *Call) Forbidden(ctx context.Context, header http.Header, tool string) error {
	c.prepareResend(metrics.RetryAccepted)
	ctx, cancel := context.WithDeadline(ctx, c.deadline)
	defer cancel()
	c.credential.permit.Release()
	challenge := oauth.ParseChallenge(header)
	if !c.HasToken() {
		return c.setCredential(c.discoverCredential(ctx, &challenge))
	}
	if err := oauth.CheckScopes(challenge.Scopes); err != nil {
		return errcode.New(Misconfigured, errcode.StepCall, "the server wants more than can be asked for: %v", err)
	}
	return c.setCredential(c.upstream.source.handleInsufficientScope(ctx, c, challenge, tool))
}

// prepareResend counts the last send as outcome, and returns how long the upstream took.
func (c *Call) prepareResend(outcome metrics.RetryOutcome) (latency time.Duration) {
	latency = time.Since(c.sentAt)
	c.countRetry(outcome)
	c.resendCount, c.nonce, c.deadline = c.resendCount+1, "", c.deadline.Add(latency)
	return latency
}

func (c *Call) setCredential(next credential, err error) error {
	if err == nil {
		c.credential = next
	}
	return err
}

// discoverCredential is for a call that has no token from the server's issuer. It returns one,
// or the error that asks for consent. challenge is nil if the call was not sent.
func (c *Call) discoverCredential(ctx context.Context, challenge *oauth.Challenge) (credential, error) {
	u, since := c.upstream, c.getMinReadTime(ctx)
	discovered, err := u.resolver.GetOrDiscover(ctx, since, challenge)
	if err != nil {
		return credential{}, err
	}
	loaded, err := u.source.load(ctx, c, since)
	switch {
	case err != nil:
		return credential{}, err
	case loaded.entry != nil && c.resendCount <= maxResends:
		return loaded, nil
	case loaded.entry != nil:
		return credential{}, errcode.NewTokenRejected("it keeps changing its issuer")
	}
	// A link must not be offered if it cannot work.
	if err := u.clients.CheckClient(ctx, discovered); err != nil {
		return credential{}, err
	}
	consentErr := *errNotConnected
	if challenge != nil && (len(u.cfg.Scopes) == 0 || challenge.IsInsufficientScope()) {
		consentErr.Scopes = u.scopes.ApplyMaxScopes(challenge.Scopes)
	}
	if err := scopes.CheckLimit(errcode.StepCall, u.scopes.SelectForFirstConsent(discovered, consentErr.Scopes)); err != nil {
		return credential{}, err
	}
	return credential{}, &consentErr
}

// IsStillConnected reports whether the user has stayed connected since the call began. A stream
// checks this before it forwards each event.
func (c *Call) IsStillConnected(ctx context.Context) bool {
	if !c.HasToken() || !c.upstream.NeedsUser() {
		return true
	}
	current, err := c.upstream.grants.GetLastKnown(ctx, c.credential.grantID)
	return err != nil || current.IsConnected() && current.DisconnectCount == c.credential.entry.DisconnectCount
}
