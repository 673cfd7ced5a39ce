package grantbroker_test

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"
)

// An operation is the kind of a request.
type operation string

const (
	opGet       operation = "get"
	opPut       operation = "put"
	opList      operation = "list"
	opDelete    operation = "delete"
	opRefresh   operation = "refresh"
	opOtherHTTP operation = "http" // any other request to the issuer or the server
)

// A simulatedRequest is one request from a replica.
type simulatedRequest struct {
	sender            *replica
	operation         operation
	key               string // the store key, or the URL path
	user              string // the owner of a refresh's token
	startedAt         time.Time
	fault             fault
	err               error
	receivedRealReply bool // the sender received a reply, and no fault replaced it
}

func (request *simulatedRequest) isStoreRequest() bool {
	return request.operation != opRefresh && request.operation != opOtherHTTP
}

func (request *simulatedRequest) isGrantRequest() bool {
	return strings.HasPrefix(request.key, "grants/")
}

// A fault alters one simulatedRequest. With the zero value, it succeeds after 1 ms each way.
type fault struct {
	requestDelay, replyDelay time.Duration // the request takes effect on arrival, even after its sender's timeout
	refused                  bool          // it fails on arrival, with no effect
	err                      error         // of a refused request; the default is errRefused
	replyLost                bool          // it takes effect, and then fails
	readLag                  time.Duration // a read returns the row as it was this long ago
	reply                    *reply        // replaces the issuer's reply
	takesEffect              bool          // the issuer handles the request although reply is set
}

// infiniteDelay exceeds every timeout.
const infiniteDelay = 24 * time.Hour

func selectNoFault(*simulatedRequest) fault { return fault{} }

// selectFaultIf returns a fault selector that gives f to the requests that match.
func selectFaultIf(matches func(*simulatedRequest) bool, f fault) func(*simulatedRequest) fault {
	return func(request *simulatedRequest) fault {
		if matches(request) {
			return f
		}
		return fault{}
	}
}

// selectQueueingDelay returns a fault selector for a server that handles the matching requests in order,
// in serviceTime each, whether or not their senders still wait.
func selectQueueingDelay(matches func(*simulatedRequest) bool, serviceTime time.Duration) func(*simulatedRequest) fault {
	var idleAt time.Time
	return func(request *simulatedRequest) fault {
		if !matches(request) {
			return fault{}
		}
		idleAt = time.Now().Add(max(time.Until(idleAt), 0) + serviceTime)
		return fault{requestDelay: time.Until(idleAt)}
	}
}

func matchOperation(op operation) func(*simulatedRequest) bool {
	return func(request *simulatedRequest) bool { return request.operation == op }
}

var (
	errRefused = errors.New("refused")
	errKilled  = errors.New("killed")
)

// sendRequest simulates the network. If the request is delivered, it runs handle with env.mu held.
func (r *replica) sendRequest(ctx context.Context, request *simulatedRequest, handle func(*simulatedRequest)) error {
	request.sender, request.startedAt = r, time.Now()
	err := r.waitWhilePaused(ctx)
	if err == nil {
		err = r.deliverRequest(ctx, request, handle)
	}
	r.env.withLock(func() {
		request.err, request.receivedRealReply = err, err == nil && request.fault.reply == nil
		r.env.onRequestEnd(request)
	})
	return err
}

// deliverRequest applies the selected fault, and waits for the reply or the end of ctx.
func (r *replica) deliverRequest(ctx context.Context, request *simulatedRequest, handle func(*simulatedRequest)) error {
	r.env.withLock(func() { request.fault = r.env.selectFault(request) })
	selected, replied := request.fault, make(chan struct{})
	time.AfterFunc(cmp.Or(selected.requestDelay, time.Millisecond), func() {
		if !selected.refused {
			r.env.withLock(func() { handle(request) })
		}
		time.AfterFunc(cmp.Or(selected.replyDelay, time.Millisecond), func() { close(replied) })
	})
	select {
	case <-replied:
	case <-ctx.Done():
	}
	err := r.waitWhilePaused(ctx)
	if err == nil && (selected.refused || selected.replyLost) {
		return cmp.Or(selected.err, errRefused)
	}
	return err
}

// waitWhilePaused blocks a paused replica at its next request or reply. Its clock still advances.
func (r *replica) waitWhilePaused(ctx context.Context) error {
	for {
		r.env.mu.Lock()
		killed, remaining := r.killed, time.Until(r.pausedUntil)
		r.env.mu.Unlock()
		if killed {
			return errKilled
		}
		if remaining <= 0 {
			return ctx.Err()
		}
		time.Sleep(remaining)
	}
}
