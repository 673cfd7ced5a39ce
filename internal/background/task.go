package background

import (
	"context"
	"sync"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/tracing"
)

// A Task is work that concurrent callers share. Its result is cached, an error too, so
// that a failing step is not repeated by every caller. The zero value is ready for use.
type Task[T any] struct {
	mu      sync.Mutex // guards lastRun
	lastRun *taskRun[T]
}

// A TaskFunc returns a result, and for how long to cache it.
type TaskFunc[T any] func(context.Context) (value T, ttl time.Duration, err error)

// A taskRun's other fields are set before done is closed.
type taskRun[T any] struct {
	done      chan struct{}
	value     T
	err       error
	expiresAt time.Time
}

// Start runs work in group, unless it is running or its last result is still cached.
// With a nil group, nothing waits for the work or cancels it.
func (t *Task[T]) Start(group *Group, work TaskFunc[T]) {
	t.getOrStartRun(context.Background(), group, work)
}

// Do is Start, and waits for the result. If ctx ends first, the work continues and the error
// is a timeout of step. A run inherits the span of the caller that starts it.
func (t *Task[T]) Do(ctx context.Context, group *Group, step string, work TaskFunc[T]) (T, error) {
	startedAt, run := time.Now(), t.getOrStartRun(ctx, group, work)
	select {
	case <-run.done:
		return run.value, run.err
	case <-ctx.Done():
		var zero T
		return zero, errcode.NewTimeout(step, time.Since(startedAt))
	}
}

// Invalidate discards a cached result. A run in progress is still shared.
func (t *Task[T]) Invalidate() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lastRun != nil && IsClosed(t.lastRun.done) {
		t.lastRun = nil
	}
}

func (t *Task[T]) getOrStartRun(callerCtx context.Context, group *Group, work TaskFunc[T]) *taskRun[T] {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := t.lastRun; last != nil && (!IsClosed(last.done) || time.Now().Before(last.expiresAt)) {
		return last
	}
	run := &taskRun[T]{done: make(chan struct{})}
	t.lastRun = run
	execute := func(ctx context.Context) {
		defer close(run.done)
		value, ttl, err := work(tracing.InheritSpan(ctx, callerCtx))
		run.value, run.err, run.expiresAt = value, err, time.Now().Add(ttl)
	}
	if group == nil {
		go execute(context.Background()) //nolint:gosec // No caller may cancel the run.
	} else {
		group.Go(execute)
	}
	return run
}

// IsClosed reports whether done, on which nothing is ever sent, is closed.
func IsClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
