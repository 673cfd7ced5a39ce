package throttle

import (
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
)

const (
	// MaxBackoffWait is the longest back-off that a caller waits for. A longer one is an error at once.
	MaxBackoffWait = 5 * time.Second
	// SlowRequestThreshold is the time after which a request may stop counting against its pool.
	SlowRequestThreshold = 3 * time.Second

	healthyPoolSize = 16
	failingPoolSize = 4
	// maxStalledRequests bounds the slow requests that leave their pools while the issuer answers nothing.
	maxStalledRequests = 64
	// reorderingMargin allows for requests that reach the issuer in another order than they were sent.
	reorderingMargin   = time.Second
	queueTimeoutFactor = 5

	// openThreshold is how many of a pool's refreshes must fail, with no success between, to open the breaker.
	openThreshold = 5
	// While it is open, the interval between healthy grants' requests starts at minProbeInterval and
	// doubles with each failuresPerDoubling. Each is tried once, so many failing accounts delay the
	// next healthy one by seconds only.
	minProbeInterval    = 50 * time.Millisecond
	failuresPerDoubling = 20
	maxProbeInterval    = 30 * time.Second
)

// An IssuerLimiter limits the refreshes that a replica sends to one issuer. Grants whose last
// refresh failed have a pool of their own, so that they cannot delay healthy ones. While its
// circuit breaker is open, each pool sends one request at a time, at growing intervals.
type IssuerLimiter struct {
	healthy, failing *pool

	mu sync.Mutex // guards the rest, each pool's failureCount and nextProbeAt, and each Slot
	// backoffLevel is the healthy pool's failureCount, with failures that had Retry-After counted twice.
	backoffLevel int
	openedAt     time.Time
	stalledCount int
	// lastReplyAt is when the issuer last answered, and newestAnsweredAt when the newest answered request was sent.
	lastReplyAt, newestAnsweredAt time.Time
	wasLastReplySlow              bool
}

type pool struct {
	slots, probeSlot *semaphore.Weighted
	failureCount     int // since the issuer's last success
	nextProbeAt      time.Time
}

func newIssuerLimiter() *IssuerLimiter {
	newPool := func(size int64) *pool {
		return &pool{slots: semaphore.NewWeighted(size), probeSlot: semaphore.NewWeighted(1)}
	}
	return &IssuerLimiter{healthy: newPool(healthyPoolSize), failing: newPool(failingPoolSize)}
}

func (l *IssuerLimiter) selectPool(hasFailed bool) *pool {
	if hasFailed {
		return l.failing
	}
	return l.healthy
}

// GetBackoff returns how long a grant must wait, which is not positive if it need not, and
// whether the breaker is open. hasFailed means that the grant's last refresh failed.
func (l *IssuerLimiter) GetBackoff(hasFailed bool) (remaining time.Duration, isOpen bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.isOpenLocked(hasFailed) {
		return 0, false
	}
	return time.Until(l.selectPool(hasFailed).nextProbeAt), true
}

// isOpenLocked lets failing grants open the breaker only for their own pool.
func (l *IssuerLimiter) isOpenLocked(hasFailed bool) bool {
	return max(l.healthy.failureCount, l.selectPool(hasFailed).failureCount) >= openThreshold
}

// Acquire waits for a slot, and for a back-off of up to MaxBackoffWait.
func (l *IssuerLimiter) Acquire(ctx context.Context, hasFailed bool) (*Slot, error) {
	startedAt, selected := time.Now(), l.selectPool(hasFailed)
	if err := l.waitForBackoff(ctx, hasFailed, startedAt); err != nil {
		return nil, err
	}
	slot := &Slot{limiter: l, hasFailed: hasFailed}
	// Every caller acquires the probe slot, and keeps it only while the breaker is open.
	for _, required := range []*semaphore.Weighted{selected.slots, selected.probeSlot} {
		if err := required.Acquire(ctx, 1); err != nil {
			slot.Release()
			return nil, errcode.NewTimeout(errcode.StepRefresh, time.Since(startedAt))
		}
		slot.held = append(slot.held, required)
	}
	if err := l.waitForBackoff(ctx, hasFailed, startedAt); err != nil {
		slot.Release()
		return nil, err
	}
	if _, isOpen := l.GetBackoff(hasFailed); !isOpen {
		selected.probeSlot.Release(1)
		slot.held = slot.held[:1]
	}
	return slot, nil
}

// waitForBackoff loops, since another request may extend the back-off.
func (l *IssuerLimiter) waitForBackoff(ctx context.Context, hasFailed bool, startedAt time.Time) error {
	for {
		remaining, _ := l.GetBackoff(hasFailed)
		if remaining <= 0 {
			return nil
		}
		if remaining > MaxBackoffWait {
			return errcode.NewIssuerUnavailable(errcode.StepRefresh, fmt.Sprintf("the issuer is failing for many users; the back-off ends in %s", remaining.Round(time.Second)), remaining)
		}
		elapsed := background.Sleep(ctx, remaining)
		if !elapsed {
			return errcode.NewTimeout(errcode.StepRefresh, time.Since(startedAt))
		}
	}
}

// RecordSuccess closes the breaker, after a request that needed no slot.
func (l *IssuerLimiter) RecordSuccess() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closeBreakerLocked()
}

func (l *IssuerLimiter) closeBreakerLocked() {
	l.healthy.failureCount, l.failing.failureCount, l.backoffLevel = 0, 0, 0
}

// recordFailureLocked schedules the next request of the failed one's pool.
func (l *IssuerLimiter) recordFailureLocked(hasFailed bool, failure *oauth.Error, now time.Time) {
	if !l.isOpenLocked(true) {
		l.openedAt, l.failing.nextProbeAt = now, now // if this failure opens it
	}
	l.selectPool(hasFailed).failureCount++
	if hasFailed {
		// These grants say little about the issuer, but may be the only ones left to probe it with.
		l.failing.nextProbeAt = now.Add(min(max(now.Sub(l.openedAt)/4, time.Second), maxProbeInterval))
		return
	}
	l.backoffLevel++
	if failure.RetryAfter > 0 {
		l.backoffLevel++
	}
	interval := float64(minProbeInterval) * math.Exp2(float64(l.backoffLevel)/failuresPerDoubling)
	l.healthy.nextProbeAt = now.Add(time.Duration(min(interval, float64(maxProbeInterval))))
}

// A Slot is the right to send the token requests of one refresh.
type Slot struct {
	limiter           *IssuerLimiter
	hasFailed         bool
	held              []*semaphore.Weighted
	isStalled         bool // it counts in stalledCount
	isFailureRecorded bool
}

// ReleaseIfStalled is called periodically for a request sent at sentAt that has taken over
// SlowRequestThreshold. It lets another request use the slot, unless the issuer is working
// through a queue: more requests would lengthen that queue until replies time out.
func (s *Slot) ReleaseIfStalled(sentAt time.Time) {
	l := s.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	hasNoRecentReply := time.Since(l.lastReplyAt) >= SlowRequestThreshold
	switch {
	case l.hasNewerReplyLocked(sentAt):
		s.releaseLocked()
	case hasNoRecentReply && len(s.held) > 0 && l.stalledCount < maxStalledRequests:
		s.releaseLocked()
		s.isStalled = true
		l.stalledCount++
	}
}

// HasTimedOut reports whether to abandon a request sent at sentAt. While the issuer answers only older
// requests, timeout runs from its last reply. It is longer if that reply was slow, since other
// replicas' requests may then be queued ahead.
func (s *Slot) HasTimedOut(sentAt time.Time, timeout time.Duration) bool {
	l := s.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasNewerReplyLocked(sentAt) {
		return time.Since(sentAt) >= timeout
	}
	if l.wasLastReplySlow && sentAt.Sub(l.lastReplyAt) < timeout {
		timeout *= queueTimeoutFactor
	}
	return min(time.Since(sentAt), time.Since(l.lastReplyAt)) >= timeout
}

func (l *IssuerLimiter) hasNewerReplyLocked(sentAt time.Time) bool {
	return l.newestAnsweredAt.Sub(sentAt) > reorderingMargin
}

// RecordResult takes the result of the refresh's last request, which was sent at sentAt. An
// OAuth rejection shows that the issuer is healthy.
func (s *Slot) RecordResult(sentAt time.Time, err error) {
	l, now := s.limiter, time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	if oauth.IsTransient(err) || oauth.IsEndpointMissing(err) {
		s.recordFailureLocked(err, now)
		return
	}
	l.closeBreakerLocked()
	l.lastReplyAt, l.wasLastReplySlow = now, now.Sub(sentAt) >= SlowRequestThreshold
	if sentAt.After(l.newestAnsweredAt) {
		l.newestAnsweredAt = sentAt
	}
}

// RecordRepeat takes the error of a request that is about to be repeated. A healthy grant releases the
// probe slot here, so that failing accounts do not delay the next grant by their repeats too.
func (s *Slot) RecordRepeat(err error) {
	s.limiter.mu.Lock()
	defer s.limiter.mu.Unlock()
	if s.hasFailed {
		return
	}
	s.recordFailureLocked(err, time.Now())
	if len(s.held) > 1 {
		s.held[1].Release(1)
		s.held = s.held[:1]
	}
}

// recordFailureLocked counts one failure for each refresh.
func (s *Slot) recordFailureLocked(err error, now time.Time) {
	if !s.isFailureRecorded {
		s.isFailureRecorded = true
		s.limiter.recordFailureLocked(s.hasFailed, oauth.AsError(err), now)
	}
}

// Release frees the slot. Further calls do nothing.
func (s *Slot) Release() {
	s.limiter.mu.Lock()
	defer s.limiter.mu.Unlock()
	s.releaseLocked()
}

func (s *Slot) releaseLocked() {
	for _, held := range s.held {
		held.Release(1)
	}
	if s.isStalled {
		s.limiter.stalledCount--
	}
	s.held, s.isStalled = nil, false
}
