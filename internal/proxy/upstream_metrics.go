package proxy

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// statusClasses are the values of the code label, in ascending order.
var statusClasses = [...]string{"2xx", "3xx", "4xx", "5xx"}

// getStatusClassIndex counts a status outside 200 to 599 as 5xx: it is not a valid final response.
func getStatusClassIndex(status int) int {
	if status < http.StatusOK || status >= http.StatusInternalServerError {
		return len(statusClasses) - 1
	}
	return (status - http.StatusOK) / 100
}

// upstreamCollectors measure the MCP requests to every upstream.
type upstreamCollectors struct {
	responses       *prometheus.CounterVec
	requestDuration *prometheus.HistogramVec
}

func newUpstreamCollectors(namespace string) upstreamCollectors {
	return upstreamCollectors{
		responses: prometheus.NewCounterVec(prometheus.CounterOpts{Namespace: namespace,
			Name: "upstream_responses_total", Help: "Responses from the upstream, by status class."}, []string{"upstream", "code"}),
		requestDuration: prometheus.NewHistogramVec(prometheus.HistogramOpts{Namespace: namespace,
			Name: "upstream_request_duration_seconds", Help: "Time from sending a request to the upstream until its response headers arrive.",
			Buckets: []float64{.005, .025, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}}, []string{"upstream"}),
	}
}

func (c upstreamCollectors) deleteSeries(upstreamName string) {
	c.responses.DeletePartialMatch(prometheus.Labels{"upstream": upstreamName})
	c.requestDuration.DeleteLabelValues(upstreamName)
}

// upstreamSeries are the series of one upstream.
type upstreamSeries struct {
	responses       [len(statusClasses)]prometheus.Counter
	requestDuration prometheus.Observer
}

// newSeries also creates each series at zero.
func (c upstreamCollectors) newSeries(upstreamName string) *upstreamSeries {
	series := &upstreamSeries{requestDuration: c.requestDuration.WithLabelValues(upstreamName)}
	for index, class := range statusClasses {
		series.responses[index] = c.responses.WithLabelValues(upstreamName, class)
	}
	return series
}

// measureRoundTrip sends req through transport. It records nothing for a request that gets no response.
func (s *upstreamSeries) measureRoundTrip(transport http.RoundTripper, req *http.Request) (*http.Response, error) {
	sentAt := time.Now()
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	s.requestDuration.Observe(time.Since(sentAt).Seconds())
	s.responses[getStatusClassIndex(resp.StatusCode)].Inc()
	return resp, nil
}
