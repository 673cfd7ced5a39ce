package metrics

import (
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

// A Suppression is why a requested refresh sent no token request.
type Suppression string

// The values of the reason label.
const (
	SuppressedJoined           Suppression = "joined"
	SuppressedAlreadyRefreshed Suppression = "already_refreshed"
	SuppressedCooldown         Suppression = "cool_down"
	SuppressedRateLimited      Suppression = "rate_limited"
	SuppressedBreakerOpen      Suppression = "breaker_open"
	SuppressedBackoff          Suppression = "backoff"
	SuppressedStoreUnavailable Suppression = "store_unavailable"
	SuppressedUnsaved          Suppression = "unsaved"
	SuppressedShutdown         Suppression = "shutdown"
	SuppressedClientUnusable   Suppression = "client_unusable"
)

// A RetryOutcome is the result of resending a request with another token.
type RetryOutcome string

// The values of the outcome label of retries_total.
const (
	RetryAccepted RetryOutcome = "accepted"
	RetryRejected RetryOutcome = "rejected"
	RetryFailed   RetryOutcome = "failed"
)

const (
	outcomeSuccess = "success"
	outcomeStarted = "started"
	outcomeNonce   = "nonce"
)

var tokenOutcomes = map[oauth.Kind]string{
	oauth.KindTransient:      "unavailable",
	oauth.KindUnknownOutcome: "unknown",
	oauth.KindRejected:       "refused",
	oauth.KindInvalidGrant:   "invalid_grant",
	oauth.KindInvalidClient:  "invalid_client",
}

// GetTokenOutcome returns the outcome label of a token request that ended with err.
func GetTokenOutcome(err error) string {
	if err == nil {
		return outcomeSuccess
	}
	requestErr := oauth.AsError(err)
	if requestErr.Code == oauth.CodeUseNonce {
		return outcomeNonce
	}
	return tokenOutcomes[requestErr.Kind]
}

// Upstream is the series of one upstream.
type Upstream struct {
	tokenRequests, suppressedRefreshes, lostGrants, discoveries, registrations, consents, retries *prometheus.CounterVec

	tokenRequestSeconds prometheus.Observer
	LeaseTakeovers      prometheus.Counter
	BreakerOpen         prometheus.Gauge
}

// ForUpstream also creates each series at zero, so that rate() sees its first event.
func (s *Set) ForUpstream(name string) *Upstream {
	s.recordStartTime(name)
	labels := prometheus.Labels{"upstream": name}
	return &Upstream{
		tokenRequests: s.tokenRequests.MustCurryWith(labels),
		suppressedRefreshes: initSeries(s.suppressedRefreshes.MustCurryWith(labels), SuppressedJoined, SuppressedAlreadyRefreshed, SuppressedCooldown,
			SuppressedRateLimited, SuppressedBreakerOpen, SuppressedBackoff, SuppressedStoreUnavailable, SuppressedUnsaved, SuppressedShutdown, SuppressedClientUnusable),
		lostGrants: initSeries(s.lostGrants.MustCurryWith(labels), record.LostReply, record.LostHolder, record.LostAtShutdown, record.LostToStaleStore),
		discoveries: initSeries(s.discoveries.MustCurryWith(labels), outcomeSuccess, errcode.Misconfigured, errcode.UpstreamUnavailable,
			errcode.IssuerUnavailable, errcode.StoreUnavailable, errcode.Internal),
		registrations: initSeries(s.registrations.MustCurryWith(labels), outcomeSuccess, errcode.Misconfigured, errcode.IssuerUnavailable, errcode.Internal),
		consents: initSeries(s.consents.MustCurryWith(labels), outcomeStarted, outcomeSuccess, errcode.Declined, errcode.UnknownFlow, errcode.WrongIssuer,
			errcode.TooManyFlows, errcode.Misconfigured, errcode.UpstreamUnavailable, errcode.IssuerUnavailable, errcode.StoreUnavailable, errcode.Internal),
		retries:             initSeries(s.retries.MustCurryWith(labels), RetryAccepted, RetryRejected, RetryFailed),
		tokenRequestSeconds: s.tokenRequestSeconds.With(labels),
		LeaseTakeovers:      s.leaseTakeovers.With(labels),
		BreakerOpen:         s.breakerOpen.With(labels),
	}
}

func initSeries[T ~string](counters *prometheus.CounterVec, labelValues ...T) *prometheus.CounterVec {
	for _, value := range labelValues {
		counters.WithLabelValues(string(value))
	}
	return counters
}

// InitTokenRequests creates the series of grantType at zero.
func (u *Upstream) InitTokenRequests(grantType string, triggers ...record.Trigger) {
	for _, trigger := range triggers {
		for _, outcome := range append(slices.Collect(maps.Values(tokenOutcomes)), outcomeSuccess, outcomeNonce) {
			u.tokenRequests.WithLabelValues(grantType, string(trigger), outcome)
		}
	}
}

// ObserveTokenRequest records a token request that ended with err after duration.
func (u *Upstream) ObserveTokenRequest(grantType string, trigger record.Trigger, duration time.Duration, err error) {
	u.tokenRequestSeconds.Observe(duration.Seconds())
	u.tokenRequests.WithLabelValues(grantType, string(trigger), GetTokenOutcome(err)).Inc()
}

// CountSuppression counts a refresh that sent no token request.
func (u *Upstream) CountSuppression(reason Suppression) {
	u.suppressedRefreshes.WithLabelValues(string(reason)).Inc()
}

// CountLostGrant counts a grant whose rotated refresh token was lost.
func (u *Upstream) CountLostGrant(cause record.LossCause) {
	u.lostGrants.WithLabelValues(string(cause)).Inc()
}

// CountDiscovery counts a run of discovery that ended with err.
func (u *Upstream) CountDiscovery(err error) {
	u.discoveries.WithLabelValues(errcode.GetOutcome(err)).Inc()
}

// CountRegistration counts a registration that ended with err.
func (u *Upstream) CountRegistration(err error) {
	u.registrations.WithLabelValues(errcode.GetOutcome(err)).Inc()
}

// CountConsentStart counts the start of a consent.
func (u *Upstream) CountConsentStart() { u.consents.WithLabelValues(outcomeStarted).Inc() }

// CountConsentEnd counts a consent that ended with err.
func (u *Upstream) CountConsentEnd(err error) {
	u.consents.WithLabelValues(errcode.GetOutcome(err)).Inc()
}

// CountRetry counts a request that was resent with another token.
func (u *Upstream) CountRetry(outcome RetryOutcome) { u.retries.WithLabelValues(string(outcome)).Inc() }
