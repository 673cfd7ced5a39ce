package proxy

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// An outcome is the label of requests_total: one of these, or the reason of the sidecar's own response.
type outcome string

const (
	outcomeForwarded outcome = "forwarded"
	outcomeAbandoned outcome = "abandoned"
)

type metrics struct {
	requests     *prometheus.CounterVec
	addedLatency *prometheus.HistogramVec
	upstream     upstreamCollectors
}

func newMetrics() *metrics {
	const namespace = "mcp_sidecar"
	return &metrics{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: namespace,
			Name: "requests_total", Help: "Requests from the agent, by outcome."}, []string{"upstream", "outcome"}),
		addedLatency: prometheus.NewHistogramVec(prometheus.HistogramOpts{Namespace: namespace,
			Name: "added_latency_seconds", Help: "Time to the start of the response, excluding the time spent waiting for the upstream.",
			Buckets: []float64{.00001, .0001, .001, .005, .025, .1, .25, 1, 2.5, 10, 25}}, []string{"upstream"}),
		upstream: newUpstreamCollectors(namespace),
	}
}

// Collectors returns the metrics of the agent listener.
func (s *SharedState) Collectors() []prometheus.Collector {
	return []prometheus.Collector{s.metrics.requests, s.metrics.addedLatency, s.metrics.upstream.responses, s.metrics.upstream.requestDuration}
}

// RemoveUpstream deletes the series of an upstream that is no longer configured.
func (s *SharedState) RemoveUpstream(name string) {
	s.metrics.requests.DeletePartialMatch(prometheus.Labels{"upstream": name})
	s.metrics.addedLatency.DeleteLabelValues(name)
	s.metrics.upstream.deleteSeries(name)
}

type routeMetrics struct {
	requests     map[outcome]prometheus.Counter
	addedLatency prometheus.Observer
	upstream     *upstreamSeries
}

// newRouteMetrics also creates each series at zero. Requests that name no upstream are
// counted under an empty upstreamName.
func (m *metrics) newRouteMetrics(upstreamName string) *routeMetrics {
	series := &routeMetrics{requests: map[outcome]prometheus.Counter{}}
	outcomes := []outcome{outcomeForwarded, outcomeAbandoned}
	for reason := range statusByReason {
		outcomes = append(outcomes, outcome(reason))
	}
	for _, label := range outcomes {
		series.requests[label] = m.requests.WithLabelValues(upstreamName, string(label))
	}
	if upstreamName != "" {
		series.addedLatency = m.addedLatency.WithLabelValues(upstreamName)
		series.upstream = m.upstream.newSeries(upstreamName)
	}
	return series
}

// countRequest must be called at most once for a request.
func (rc *requestContext) countRequest(label outcome) {
	rc.outcome = label
	if rc.route == nil {
		rc.unroutedMetrics.requests[label].Inc()
		return
	}
	rc.route.metrics.requests[label].Inc()
	rc.route.metrics.addedLatency.Observe((time.Since(rc.startedAt) - rc.upstreamDuration).Seconds())
}
