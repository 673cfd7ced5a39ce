// Package background runs work that outlives its caller: goroutines that a shutdown waits
// for ([Group]), singleflight with a cached result ([Task]), and retries ([Retry]).
package background

import (
	"context"
	"sync"
	"time"
)

// A Group owns goroutines that no caller may cancel.
type Group struct {
	ctx        context.Context
	cancel     context.CancelFunc
	drainCtx   context.Context
	startDrain context.CancelFunc
	goroutines sync.WaitGroup

	mu             sync.Mutex // guards drainStartedAt and closed
	drainStartedAt time.Time
	closed         bool
}

// NewGroup returns a group with no goroutine.
func NewGroup() *Group {
	g := new(Group)
	g.ctx, g.cancel = context.WithCancel(context.Background())
	g.drainCtx, g.startDrain = context.WithCancel(context.Background())
	return g
}

// Go runs work with the group's context. Close does not wait for work that starts after it,
// which finds the group draining.
func (g *Group) Go(work func(context.Context)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		go work(g.ctx)
		return
	}
	g.goroutines.Go(func() { work(g.ctx) })
}

// Context is canceled when Close returns or times out.
func (g *Group) Context() context.Context { return g.ctx }

// DrainContext is canceled by Drain.
func (g *Group) DrainContext() context.Context { return g.drainCtx }

// Drain begins a shutdown, in which optional work should stop.
func (g *Group) Drain() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.drainStartedAt.IsZero() {
		g.drainStartedAt = time.Now()
		g.startDrain()
	}
}

// GetDrainDuration returns the time since the first Drain, and whether there was one.
func (g *Group) GetDrainDuration() (elapsed time.Duration, draining bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return time.Since(g.drainStartedAt), !g.drainStartedAt.IsZero()
}

// Close drains the group and waits for its goroutines. It cancels their context timeout
// after the drain began.
func (g *Group) Close(timeout time.Duration) {
	g.Drain()
	g.mu.Lock()
	g.closed = true
	timer := time.AfterFunc(time.Until(g.drainStartedAt.Add(timeout)), g.cancel)
	g.mu.Unlock()

	g.goroutines.Wait()
	timer.Stop()
	g.cancel()
}
