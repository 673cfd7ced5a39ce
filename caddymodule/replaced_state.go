package caddymodule

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
)

// A reload that changes the location of the rows creates another sharedState, so that no grant
// of one store is served from another or written to it. The replaced state stays in the
// background until its grants are saved: at its own location, or at the new one if that proves
// to be the same store.

var storeComparisonRetry = background.RetryPolicy{InitialDelay: 250 * time.Millisecond, MaxDelay: 2 * time.Second}

var states = stateRegistry{replaced: map[*sharedState]context.CancelFunc{}}

// A stateRegistry tracks the running configuration, and the states that it has replaced.
type stateRegistry struct {
	closing sync.WaitGroup // counts the elements of replaced

	mu       sync.Mutex // guards the fields below
	running  *App
	replaced map[*sharedState]context.CancelFunc // the function starts the state's shutdown timeout
}

func (r *stateRegistry) setRunningApp(app *App) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.running = app
}

func (r *stateRegistry) getRunningApp() *App {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.running
}

func (r *stateRegistry) listReplacedBrokers() (brokers []*grantbroker.Broker) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for state := range r.replaced {
		brokers = append(brokers, state.broker)
	}
	return brokers
}

// closeState closes s in the background if another state is running. Otherwise it closes every state, and waits.
func (r *stateRegistry) closeState(s *sharedState) {
	s.drain()
	if running := r.getRunningApp(); running != nil && running.shared != s {
		r.closeInBackground(s)
		return
	}
	r.startShutdownTimeouts()
	s.broker.Close()
	s.closeStore()
	r.closing.Wait()
	r.setRunningApp(nil)
}

// startShutdownTimeouts limits how long the replaced states may still take to save.
func (r *stateRegistry) startShutdownTimeouts() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, startTimeout := range r.replaced {
		startTimeout()
	}
}

func (r *stateRegistry) closeInBackground(s *sharedState) {
	shutdownCtx, startTimeout := context.WithCancel(context.Background())
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replaced[s] = startTimeout
	r.closing.Go(func() {
		followCtx, stopFollowing := context.WithCancel(context.Background())
		var follower sync.WaitGroup
		follower.Go(func() { r.followRunningStore(followCtx, s) })
		s.broker.CloseWhenSaved(shutdownCtx)
		stopFollowing()
		follower.Wait()
		s.closeStore()
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.replaced, s)
	})
}

// followRunningStore gives s the Vault settings of each running configuration that has the same
// store, until ctx ends.
func (r *stateRegistry) followRunningStore(ctx context.Context, s *sharedState) {
	// Most states have nothing to save, and that of a rejected configuration must send no request.
	hasPendingWork := background.Sleep(ctx, storeComparisonRetry.InitialDelay)
	if !hasPendingWork || s.vault == nil {
		return
	}
	var compared *App
	background.Retry(ctx, storeComparisonRetry, func() bool {
		running := r.getRunningApp()
		if running == nil || running == compared {
			return false
		}
		s.setLogger(running.logger)
		isSameStore, err := s.broker.SharesStore(ctx, running.shared.broker)
		if err != nil {
			return false
		}
		compared = running
		if isSameStore {
			s.applyConfig(running.Vault, running.logger)
		} else {
			running.logger.Warn("the configured store is not the previous one; unsaved grants are kept until the previous one accepts them",
				zap.String("step", "store"), zap.String("previous_address", s.key.address))
		}
		return false
	})
}
