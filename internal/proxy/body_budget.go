package proxy

import (
	"fmt"
	"sync/atomic"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

const (
	memoryBudgetBytes = 128 << 20 // for the chunks of all bodies together, except each body's first
	fileBudgetBytes   = 1 << 30   // for all temporary files together, unless max_body is larger
)

// A bodyBudget limits the memory and the temporary files of all request bodies. It never blocks.
type bodyBudget struct{ memoryBytes, fileBytes atomic.Int64 }

func (b *bodyBudget) tryAcquireChunk() bool {
	return tryAdd(&b.memoryBytes, chunkSize, memoryBudgetBytes)
}

func (b *bodyBudget) releaseChunk() { b.memoryBytes.Add(-chunkSize) }

func (b *bodyBudget) acquireFileBytes(byteCount, maxFileBytes int64) error {
	isAcquired := tryAdd(&b.fileBytes, byteCount, maxFileBytes)
	if isAcquired {
		return nil
	}
	return &grantbroker.Error{Reason: reasonOverloaded, Step: stepForward,
		Message: fmt.Sprintf("the temporary files of large requests in progress would exceed the limit of %d bytes", maxFileBytes)}
}

func (b *bodyBudget) releaseFileBytes(byteCount int64) { b.fileBytes.Add(-byteCount) }

// tryAdd adds delta to total, unless the sum would exceed limit.
func tryAdd(total *atomic.Int64, delta, limit int64) bool {
	for {
		current := total.Load()
		if delta > limit-current {
			return false
		}
		isSwapped := total.CompareAndSwap(current, current+delta)
		if isSwapped {
			return true
		}
	}
}
