package record

import (
	"math/rand/v2"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

// A Backoff records consecutive failed requests, for the whole fleet.
type Backoff struct {
	FailureCount int `json:"failures,omitempty"`
	// AmbiguousCount counts the failures whose OAuth error does not say whether the grant is invalid.
	AmbiguousCount int            `json:"refusals,omitempty"`
	RetryAt        time.Time      `json:"retry_at,omitzero"`
	FailureReason  errcode.Reason `json:"failure_reason,omitempty"`
	FailureMessage string         `json:"failure,omitempty"`
}

// NewError returns the error that callers get until RetryAt.
func (b Backoff) NewError(step string, now time.Time) *errcode.Error {
	return &errcode.Error{Reason: b.FailureReason, Step: step, Message: b.FailureMessage, RetryAfter: max(b.RetryAt.Sub(now), time.Second)}
}

// computeJitter returns a random duration below limit.
func computeJitter(limit time.Duration) time.Duration { return rand.N(max(limit, 1)) }
