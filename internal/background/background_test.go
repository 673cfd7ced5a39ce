package background

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

func TestTaskSharesARunAndCachesItsError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var task Task[int]
		var runCount atomic.Int32
		errFailed := errors.New("failed")
		do := func(ctx context.Context) error {
			_, err := task.Do(ctx, nil, errcode.StepDiscovery, func(context.Context) (int, time.Duration, error) {
				runCount.Add(1)
				time.Sleep(2 * time.Second)
				return 0, time.Minute, errFailed
			})
			return err
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := do(ctx); err == nil || !strings.Contains(err.Error(), "discovery timed out after 1s") {
			t.Errorf("a caller that stops waiting gets %v", err)
		}
		for _, c := range []struct {
			before           func()
			expectedRunCount int32
		}{{func() {}, 1}, {func() { time.Sleep(59 * time.Second) }, 1}, {func() { time.Sleep(time.Second) }, 2}, {task.Invalidate, 3}} {
			c.before()
			if err := do(t.Context()); !errors.Is(err, errFailed) || runCount.Load() != c.expectedRunCount {
				t.Errorf("error %v after %d runs, expected %d runs", err, runCount.Load(), c.expectedRunCount)
			}
		}
	})
}

func TestRetrySchedule(t *testing.T) {
	for expected, policy := range map[string]RetryPolicy{
		"[0s 3s 8s 13s]": {InitialDelay: 2 * time.Second, MaxDelay: 4 * time.Second, MaxAttempts: 4},
		"[0s 2s 4s]":     {InitialDelay: 2 * time.Second, MaxDelay: 2 * time.Second, MaxAttempts: 3, IncludesAttempt: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			var offsets []time.Duration
			startedAt := time.Now()
			done := Retry(t.Context(), policy, func() bool {
				offsets = append(offsets, time.Since(startedAt))
				time.Sleep(time.Second)
				return false
			})
			if done || fmt.Sprint(offsets) != expected {
				t.Errorf("%+v: done = %t, attempts at %v; expected %s", policy, done, offsets, expected)
			}
		})
	}
}
