package throttle

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

const maxConcurrentReads = 32

// A ReadLimiter lets maxConcurrentReads reads reach the store at a time. Without it, a burst
// of calls slows the store until every request times out, saves included.
type ReadLimiter struct {
	slots        chan struct{}
	successCount atomic.Int64
}

// NewReadLimiter returns a limiter with every slot free.
func NewReadLimiter() *ReadLimiter {
	return &ReadLimiter{slots: make(chan struct{}, maxConcurrentReads)}
}

// Acquire waits for a slot for as long as another read succeeds in each stallTimeout.
func (l *ReadLimiter) Acquire(ctx context.Context, stallTimeout time.Duration) error {
	ticker := time.NewTicker(stallTimeout)
	defer ticker.Stop()
	previousCount := l.successCount.Load()
	for {
		select {
		case l.slots <- struct{}{}:
			return nil
		case <-ctx.Done():
			return errcode.NewStoreUnavailable(ctx.Err())
		case <-ticker.C:
		}
		currentCount := l.successCount.Load()
		if currentCount == previousCount {
			return errcode.NewStoreUnavailable(fmt.Errorf("no read has succeeded for %s", stallTimeout))
		}
		previousCount = currentCount
	}
}

// Release frees the slot of a read.
func (l *ReadLimiter) Release(succeeded bool) {
	if succeeded {
		l.successCount.Add(1)
	}
	<-l.slots
}
