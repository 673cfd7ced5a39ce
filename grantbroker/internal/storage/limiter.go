package storage

import (
	"context"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/mcpsidecar/mcp-sidecar/internal/background"
)

// A Priority orders the requests that wait for a rate-limited store.
type Priority int

// The priorities, lowest first.
const (
	PriorityBulk  Priority = iota // an operator's command, which may wait for minutes
	PriorityRead                  // the default
	PriorityLease                 // a refresh, a consent or a disconnect that is under way
	PrioritySave                  // tokens that exist nowhere else, and the lease that protects them
)

type priorityKey struct{}

// WithPriority returns a context whose requests have priority.
func WithPriority(ctx context.Context, priority Priority) context.Context {
	return context.WithValue(ctx, priorityKey{}, priority)
}

func getPriority(ctx context.Context) Priority {
	if priority, isSet := ctx.Value(priorityKey{}).(Priority); isSet {
		return priority
	}
	return PriorityRead
}

const (
	// A pause without Retry-After doubles from minPause to maxPause while no request succeeds.
	minPause = time.Second
	maxPause = 4 * time.Second
	// maxRetryAfter bounds a pause that the store asks for.
	maxRetryAfter = time.Minute

	// minEstimatedLimit is the lowest estimate of the store's limit, in requests per second.
	minEstimatedLimit = 4.0
	// After a rejection the rate starts rateReduction below the estimated limit. It follows a cubic curve,
	// as in RFC 9438, which is flat at the estimated limit after plateauDelay, and then rises until limitTTL.
	rateReduction = 0.4
	plateauDelay  = 30 * time.Second
	limitTTL      = 5 * plateauDelay
)

// A rateLimiter paces a replica's requests once the store has rejected one. Until then it delays nothing.
type rateLimiter struct {
	bucket *rate.Limiter
	// A request holds the lock of its own priority and of each higher one while it waits. So at most
	// one request of a lower priority is ever ahead of another.
	priorityLocks [PrioritySave]*semaphore.Weighted

	mu             sync.Mutex // guards the rest
	estimatedLimit float64    // the rate at which the store last began to reject requests, or zero if unknown
	rejectedAt     time.Time
	pausedUntil    time.Time
	pause          time.Duration // the last one, or zero if a request has succeeded since
	windowStart    time.Time     // successCount is for the second from windowStart, previousCount for the one before
	successCount   int
	previousCount  int
}

func newRateLimiter() *rateLimiter {
	return &rateLimiter{bucket: rate.NewLimiter(rate.Inf, 1), priorityLocks: [PrioritySave]*semaphore.Weighted{semaphore.NewWeighted(1), semaphore.NewWeighted(1), semaphore.NewWeighted(1)}}
}

// getState returns the rate allowed now, and when requests may resume.
func (l *rateLimiter) getState() (limit rate.Limit, pausedUntil time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.getLimitLocked(time.Now()), l.pausedUntil
}

func (l *rateLimiter) getLimitLocked(now time.Time) rate.Limit {
	elapsed := max(now.Sub(l.pausedUntil), 0)
	if elapsed >= limitTTL || l.estimatedLimit == 0 {
		return rate.Inf
	}
	return rate.Limit(l.estimatedLimit * (1 + rateReduction*math.Pow(float64(elapsed-plateauDelay)/float64(plateauDelay), 3)))
}

// wait returns when a request of ctx's priority may be sent. A save never waits: a late renewal
// loses its lease, and during a pause its callers are served from memory while it is retried.
func (l *rateLimiter) wait(ctx context.Context) error {
	limit, pausedUntil := l.getState()
	priority := getPriority(ctx)
	switch {
	case priority == PrioritySave && time.Now().Before(pausedUntil):
		return &RateLimitError{RetryAfter: time.Until(pausedUntil)}
	case priority == PrioritySave:
		l.bucket.Allow() // takes the place of another request
		return nil
	case limit == rate.Inf && time.Now().After(pausedUntil):
		return nil
	}
	for _, lock := range l.priorityLocks[priority:] {
		if err := lock.Acquire(ctx, 1); err != nil {
			return err
		}
		defer lock.Release(1)
	}
	for {
		limit, pausedUntil := l.getState()
		remaining := time.Until(pausedUntil.Add(WriteRetryInterval)) // so that waiting saves are first after a pause
		if remaining <= 0 {
			l.bucket.SetLimit(limit)
			return l.bucket.Wait(ctx)
		}
		elapsed := background.Sleep(ctx, remaining)
		if !elapsed {
			return ctx.Err()
		}
	}
}

// recordAccepted counts a request sent at sentAt that the store did not reject for its rate.
func (l *rateLimiter) recordAccepted(sentAt time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.advanceWindow(time.Now())
	l.successCount++
	if sentAt.After(l.rejectedAt) {
		l.pause = 0
	}
}

func (l *rateLimiter) advanceWindow(now time.Time) {
	age := now.Sub(l.windowStart)
	switch {
	case age >= 2*time.Second:
		l.windowStart, l.successCount, l.previousCount = now, 0, 0
	case age >= time.Second:
		l.windowStart, l.successCount, l.previousCount = l.windowStart.Add(time.Second), 0, l.successCount
	}
}

// recordRejected pauses all requests. It lowers the estimated limit once for each run of rejections.
func (l *rateLimiter) recordRejected(sentAt time.Time, retryAfter time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !sentAt.After(l.rejectedAt) {
		return // it was in flight with the request that began this pause
	}
	now := time.Now()
	if l.pause == 0 {
		l.advanceWindow(now)
		observedRate := float64(max(l.successCount, l.previousCount))
		l.estimatedLimit = max(min(observedRate, float64(l.getLimitLocked(now))), minEstimatedLimit)
		if observedRate < minEstimatedLimit && now.Sub(l.rejectedAt) > limitTTL {
			l.estimatedLimit = 0 // one rejection of a quiet replica says nothing about the limit
		}
	}
	l.pause = min(max(2*l.pause, minPause), maxPause)
	l.rejectedAt, l.pausedUntil = now, now.Add(max(l.pause, min(retryAfter, maxRetryAfter)))
}
