package cli

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// minHeapGrowthBytes is the least heap growth between two collections.
const minHeapGrowthBytes = 24 << 20

// configureGCPacing makes the heap growth between collections proportional to the scannable
// memory, unless GOGC is set. A memory limit still takes precedence.
//
// Go's default is proportional to the live heap. This heap is either a few MiB, so Go would
// collect every few hundred calls, or mostly tokens and bodies, which contain no pointers to
// scan and need not be doubled.
func configureGCPacing() {
	if os.Getenv("GOGC") == "" {
		runAfterEachGC(updateGCPercent)
	}
}

func updateGCPercent() {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}, {Name: "/gc/scan/total:bytes"}}
	metrics.Read(samples)
	baseBytes := samples[0].Value.Uint64() + samples[1].Value.Uint64() + samples[2].Value.Uint64() // GOGC is a percentage of this
	growthBytes := max(minHeapGrowthBytes, samples[3].Value.Uint64())
	debug.SetGCPercent(int(100 * growthBytes / max(baseBytes, 4<<20))) //nolint:gosec // It is a few hundred at most.
}

func runAfterEachGC(callback func()) {
	runtime.AddCleanup(new(*byte), func(struct{}) {
		callback()
		runAfterEachGC(callback)
	}, struct{}{})
}
