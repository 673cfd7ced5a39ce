package feed

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/logging"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/tracing"
)

const (
	pollInterval = 2 * time.Second
	// idleTimeout is the time without a call after which polling stops.
	idleTimeout = time.Minute
	// maxFeedAge is the age of the last poll at which a call waits for another, up to syncTimeout.
	maxFeedAge  = 4 * time.Second
	syncTimeout = 2 * time.Second
	// minReadInterval keeps a replica under ten reads of the feed a second.
	minReadInterval = 110 * time.Millisecond
)

var errStaleFeed = errors.New("the store returned an older change feed than it did before")

// A Reader is one replica's view of the feed.
type Reader struct {
	rows        storage.Client
	group       *background.Group
	logger      *logging.Root
	onOlderFeed func()

	wasUsed, isPolling atomic.Bool
	// isFailing means that the last read failed or is overdue, so calls do not wait for one.
	isFailing  atomic.Bool
	readTask   background.Task[struct{}]
	lastReadAt time.Time // owned by readTask

	mu   sync.RWMutex // guards view
	view view
}

// NewReader returns a reader that makes no request until it is used. It calls onOlderFeed when the
// store may have been restored.
func NewReader(rows storage.Client, group *background.Group, logger *logging.Root, onOlderFeed func()) *Reader {
	return &Reader{rows: rows, group: group, logger: logger, onOlderFeed: onOlderFeed, view: view{users: map[string]userChanges{}}}
}

// Check judges a cached grant for a call that began at now. It waits for a read of the feed
// if the last one is too old, unless the store is failing.
func (r *Reader) Check(ctx context.Context, cached CachedGrant, now time.Time) Validity {
	r.KeepPolling()
	validity, syncedAt := r.checkView(cached, now)
	age := now.Sub(syncedAt)
	if age < maxFeedAge || age < r.rows.ScaleTimeout(maxFeedAge) || now.Sub(cached.ReadAt) < maxFeedAge || r.isFailing.Load() {
		return validity
	}
	r.waitForRead(ctx, now.Add(-maxFeedAge))
	validity, _ = r.checkView(cached, now)
	return validity
}

func (r *Reader) checkView(cached CachedGrant, now time.Time) (validity Validity, syncedAt time.Time) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.view.check(cached, now), r.view.syncedAt
}

// GetMinReadTime returns a time, never zero, after which a read shows every change to user that
// was made before startedAt. If the feed cannot tell, that is startedAt.
func (r *Reader) GetMinReadTime(ctx context.Context, user string, startedAt time.Time) time.Time {
	r.KeepPolling()
	if r.isFailing.Load() {
		return startedAt
	}
	isCurrent := r.waitForRead(ctx, startedAt)
	if !isCurrent {
		return startedAt
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.view.getMinReadTime(record.ComputeShortDigest(user), startedAt)
}

// KeepPolling polls the feed until idleTimeout from now.
func (r *Reader) KeepPolling() {
	if !r.wasUsed.Load() {
		r.wasUsed.Store(true)
	}
	shouldStart := !r.isPolling.Load() && r.isPolling.CompareAndSwap(false, true)
	if shouldStart {
		r.group.Go(func(context.Context) { r.pollUntilIdle(r.group.DrainContext()) })
	}
}

// pollUntilIdle leaves isPolling set after a drain, so that it does not start again.
func (r *Reader) pollUntilIdle(ctx context.Context) {
	usedAt := time.Now()
	isIdle := background.Retry(ctx, background.RetryPolicy{InitialDelay: pollInterval, MaxDelay: pollInterval, IncludesAttempt: true}, func() bool {
		wasUsed := r.wasUsed.Swap(false)
		if wasUsed {
			usedAt = time.Now()
		}
		if time.Since(usedAt) >= idleTimeout {
			return true
		}
		_, _ = r.readTask.Do(ctx, nil, errcode.StepStore, r.readFeed) // readFeed logs its error
		return false
	})
	r.isPolling.Store(!isIdle)
}

// waitForRead reports whether a read that began at since or later has succeeded.
func (r *Reader) waitForRead(ctx context.Context, since time.Time) bool {
	waitCtx, cancel := context.WithTimeout(ctx, r.rows.ScaleTimeout(syncTimeout))
	defer cancel()
	for !r.isSyncedSince(since) {
		if _, err := r.readTask.Do(waitCtx, nil, errcode.StepStore, r.readFeed); err != nil {
			if ctx.Err() == nil {
				r.isFailing.Store(true)
			}
			return false
		}
	}
	return true
}

func (r *Reader) isSyncedSince(since time.Time) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return !r.view.syncedAt.Before(since)
}

// readFeed runs outside the group, since no shutdown needs to wait for it.
func (r *Reader) readFeed(taskCtx context.Context) (struct{}, time.Duration, error) {
	ctx := storage.WithPriority(tracing.InheritSpan(r.group.Context(), taskCtx), storage.PriorityLease)
	background.Sleep(ctx, minReadInterval-time.Since(r.lastReadAt))
	r.lastReadAt = time.Now()
	var row record.Changes
	err := r.rows.Get(ctx, record.ChangesKey, &row)
	if err == nil {
		r.mu.Lock()
		err = r.view.apply(&row, r.lastReadAt, time.Now())
		r.mu.Unlock()
	}
	if errors.Is(err, errStaleFeed) {
		r.onOlderFeed()
	}
	wasFailing := r.isFailing.Swap(err != nil)
	if err != nil && !wasFailing && ctx.Err() == nil {
		r.logger.Zap().Warn("reading the change feed failed; cached grants are reloaded every 30 s until it succeeds", zap.String("step", errcode.StepStore), zap.Error(err))
	}
	return struct{}{}, 0, err
}
