package proxy

import (
	"sync"
	"time"
)

// streamPollInterval is how often an open stream checks its user's cached connection.
const streamPollInterval = time.Second

// A poller calls a function periodically, with no goroutine between the calls.
type poller struct {
	poll func() (shouldContinue bool)

	mu        sync.Mutex // guards timer and isStopped
	timer     *time.Timer
	isStopped bool
}

// start calls poll after firstDelay, and then every streamPollInterval.
func (p *poller) start(firstDelay time.Duration, poll func() (shouldContinue bool)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.poll = poll
	p.timer = time.AfterFunc(firstDelay, p.runPoll)
}

func (p *poller) runPoll() {
	shouldContinue := p.poll()
	p.mu.Lock()
	defer p.mu.Unlock()
	if shouldContinue && !p.isStopped {
		p.timer.Reset(streamPollInterval)
	}
}

// stop does not wait for a poll in progress.
func (p *poller) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isStopped = true
	p.timer.Stop()
}
