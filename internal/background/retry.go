package background

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v7"
)

// A RetryPolicy doubles the delay between attempts from InitialDelay up to MaxDelay.
type RetryPolicy struct {
	InitialDelay, MaxDelay time.Duration
	// MaxAttempts is unlimited if zero.
	MaxAttempts uint
	// IncludesAttempt measures each delay from the start of the attempt before it.
	IncludesAttempt bool
}

var errNotDone = errors.New("the attempt must be repeated")

// Retry calls attempt until it is done, and reports whether it was. It makes the first
// attempt even if ctx has ended.
func Retry(ctx context.Context, policy RetryPolicy, attempt func() (done bool)) bool {
	schedule := &retrySchedule{includesAttempt: policy.IncludesAttempt,
		BackOff: &backoff.ExponentialBackOff{InitialInterval: policy.InitialDelay, MaxInterval: policy.MaxDelay, Multiplier: 2}}
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		schedule.attemptStartedAt = time.Now()
		if attempt() {
			return struct{}{}, nil
		}
		return struct{}{}, errNotDone
	}, backoff.WithBackOff(schedule), backoff.WithMaxTries(policy.MaxAttempts), backoff.WithMaxElapsedTime(0))
	return err == nil
}

type retrySchedule struct {
	backoff.BackOff
	includesAttempt  bool
	attemptStartedAt time.Time
}

func (s *retrySchedule) NextBackOff() time.Duration {
	delay := s.BackOff.NextBackOff()
	if s.includesAttempt {
		return max(delay-time.Since(s.attemptStartedAt), 0)
	}
	return delay
}

// ComputeBackoff returns the delay after failureCount consecutive failures, for a count that
// is stored or shared. It doubles from a second up to maxDelay, less up to a quarter of jitter.
func ComputeBackoff(failureCount int, maxDelay time.Duration) time.Duration {
	delay := min(time.Second<<min(failureCount-1, 10), maxDelay)
	return delay - rand.N(delay/4)
}

// Sleep reports whether duration passed before ctx ended.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
