package feed

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/logging"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

// pendingDuration is the time within which an announced write has landed, if it ever does.
const pendingDuration = 2 * time.Minute

// completionRetry lasts as long as a cache entry.
var completionRetry = background.RetryPolicy{InitialDelay: storage.WriteRetryInterval, MaxDelay: 2 * time.Second, MaxAttempts: 300}

// A Writer appends to the feed. Concurrent appends share one write.
type Writer struct {
	rows      storage.Client
	group     *background.Group
	logger    *logging.Root
	writeSlot *semaphore.Weighted

	mu     sync.Mutex // guards queued
	queued map[*edit]struct{}
}

type edit func(*record.Changes)

// NewWriter returns the writer of one replica.
func NewWriter(rows storage.Client, group *background.Group, logger *logging.Root) *Writer {
	return &Writer{rows: rows, group: group, logger: logger, writeSlot: semaphore.NewWeighted(1), queued: map[*edit]struct{}{}}
}

// A Change is one write to a user's grant, or one batch of an import. One goroutine owns it.
type Change struct {
	writer      *Writer
	id          string
	userDigest  string
	isAnnounced bool
}

// NewChange returns a change for userDigest, which may be record.AnyNewUser. It writes nothing.
func (w *Writer) NewChange(userDigest string) *Change {
	return &Change{writer: w, id: rand.Text(), userDigest: userDigest}
}

// Announce must precede the write. After one success, further calls do nothing.
func (c *Change) Announce(ctx context.Context) error {
	if c.isAnnounced {
		return nil
	}
	pending := record.PendingChange{ID: c.id, UserDigest: c.userDigest, DurationMillis: c.writer.rows.ScaleTimeout(pendingDuration).Milliseconds(), AnnouncedAt: time.Now()}
	err := c.writer.apply(ctx, func(row *record.Changes) { row.AddPending(pending) })
	c.isAnnounced = err == nil
	return err
}

// Complete announces, in the background, that the row of audience is now at version. A change
// whose write may still land must be left pending instead. done is closed when the append has ended.
func (c *Change) Complete(audience string, version int) (done <-chan struct{}) {
	ended := make(chan struct{})
	w, completed := c.writer, record.CompletedChange{UserDigest: c.userDigest, AudienceDigest: record.ShortenDigest(audience), Version: version}
	w.group.Go(func(ctx context.Context) {
		defer close(ended)
		var err error
		isStored := background.Retry(w.group.DrainContext(), completionRetry, func() bool {
			err = w.apply(storage.WithPriority(ctx, storage.PriorityLease), func(row *record.Changes) { row.Complete(c.id, completed) })
			return err == nil
		})
		if !isStored {
			w.logger.Zap().Warn("appending to the change feed failed", zap.String("step", errcode.StepStore), zap.Error(err))
		}
	})
	return ended
}

// apply returns once change is stored, by this caller or by one that was ahead of it.
func (w *Writer) apply(ctx context.Context, change edit) error {
	w.updateQueue(func() { w.queued[&change] = struct{}{} })
	defer w.updateQueue(func() { delete(w.queued, &change) })
	if err := w.writeSlot.Acquire(ctx, 1); err != nil {
		return errcode.NewStoreUnavailable(err)
	}
	defer w.writeSlot.Release(1)
	var batch map[*edit]struct{}
	w.updateQueue(func() { batch = maps.Clone(w.queued) })
	if _, isQueued := batch[&change]; !isQueued {
		return nil
	}
	if err := w.writeBatch(ctx, batch); err != nil {
		return err
	}
	w.updateQueue(func() {
		for stored := range batch {
			delete(w.queued, stored)
		}
	})
	return nil
}

func (w *Writer) updateQueue(update func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	update()
}

// writeBatch outlasts the conflicts of a busy fleet, but not a store that keeps returning an old row.
func (w *Writer) writeBatch(ctx context.Context, batch map[*edit]struct{}) (err error) {
	background.Retry(ctx, background.RetryPolicy{MaxAttempts: 8}, func() bool {
		_, err = w.rows.Update(ctx, record.ChangesKey, func(row *record.Changes) error {
			for change := range batch {
				(*change)(row)
			}
			return nil
		})
		return !errors.Is(err, storage.ErrConflict)
	})
	return err
}
