//go:build soak

package soak

import (
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

// gauges must not grow: from the second quarter of the run to the last, the minimum of each may rise
// by 10%, or by its tolerance if that is more. Using the minimum excludes garbage, and the calls
// that accumulate during an outage.
var gauges = [...]struct {
	name      string
	tolerance float64
}{
	{"go_memstats_heap_alloc_bytes", 1 << 20},
	{"process_resident_memory_bytes", 4 << 20},
	{"go_goroutines", 10},
	{"process_open_fds", 10},
}

type (
	sample  [len(gauges)]float64
	history []sample
)

func readGauges(t *testing.T, s *harness.Sidecar) (readings sample) {
	metrics := s.FetchMetrics()
	for i, gauge := range gauges {
		match := regexp.MustCompile(`(?m)^` + gauge.name + ` (\S+)$`).FindStringSubmatch(metrics)
		if match == nil {
			t.Fatalf("there is no metric %s", gauge.name)
		}
		readings[i] = harness.Must(strconv.ParseFloat(match[1], 64))(t)
	}
	return readings
}

func (h history) checkNoGrowth(t *testing.T, replica string) {
	for i, gauge := range gauges {
		var minimums [4]float64
		for quarter := range minimums {
			var readings []float64
			for _, s := range h[len(h)*quarter/4 : len(h)*(quarter+1)/4] {
				readings = append(readings, s[i])
			}
			minimums[quarter] = slices.Min(readings)
		}
		t.Logf("%s: %s by quarter: %.0f", replica, gauge.name, minimums)
		if minimums[3]-minimums[1] > max(minimums[1]/10, gauge.tolerance) {
			t.Errorf("%s: %s grew from %.0f to %.0f", replica, gauge.name, minimums[1], minimums[3])
		}
	}
}
