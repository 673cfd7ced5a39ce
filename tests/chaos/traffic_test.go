//go:build chaos

package chaos

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"
)

// A trafficResult summarizes the calls of startTraffic.
type trafficResult struct {
	outcomes                outcomeCounts
	callCount, failureCount int
	longestCall             time.Duration
	// lastFailureAfter is the time from the start of the traffic to the end of its last failed call.
	lastFailureAfter time.Duration
}

// startTraffic starts one caller for each entry of users. A caller makes at most one call per interval,
// round-robin over the replicas. stop waits for the calls in progress.
func (env *testEnvironment) startTraffic(users []string, interval time.Duration) (stop func() trafficResult) {
	ctx, cancel := context.WithCancel(env.T.Context())
	var callers sync.WaitGroup
	var mu sync.Mutex // guards result
	result, startedAt := trafficResult{outcomes: outcomeCounts{}}, time.Now()
	recordCall := func(outcome string, duration time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		result.outcomes[outcome]++
		result.callCount++
		result.longestCall = max(result.longestCall, duration)
		if outcome != outcomeOK {
			result.failureCount++
			result.lastFailureAfter = roundedSince(startedAt)
		}
	}
	for userIndex, user := range users {
		callers.Go(func() {
			tick := time.NewTicker(interval)
			defer tick.Stop()
			for replicaIndex := userIndex; ctx.Err() == nil; replicaIndex++ {
				sentAt := time.Now()
				outcome := callWhoami(env.replica(replicaIndex), user)
				recordCall(outcome, roundedSince(sentAt))
				<-tick.C
			}
		})
	}
	return func() trafficResult {
		cancel()
		callers.Wait()
		return result
	}
}

// runTraffic runs startTraffic for duration, with an interval of one second.
func (env *testEnvironment) runTraffic(users []string, duration time.Duration) trafficResult {
	stop := env.startTraffic(users, time.Second)
	<-time.After(duration)
	return stop()
}

// runOnOneAndThreeReplicas runs test twice in parallel. Limits on token requests apply to each
// replica, so one replica reaches them first, and three contend for leases.
func runOnOneAndThreeReplicas(t *testing.T, test func(t *testing.T, replicaCount int)) {
	t.Parallel()
	for _, replicaCount := range []int{1, 3} {
		t.Run(fmt.Sprint("replicas=", replicaCount), func(t *testing.T) {
			t.Parallel()
			test(t, replicaCount)
		})
	}
}

// keepReplicas stops all but the first count replicas.
func (env *testEnvironment) keepReplicas(count int) {
	for _, replica := range env.replicas[count:] {
		replica.Stop()
	}
	env.replicas = env.replicas[:count]
}
