package proxy

import (
	"net/http"
	"testing"
)

func TestEveryStatusHasAClass(t *testing.T) {
	for status, expected := range map[int]string{101: "5xx", 200: "2xx", 299: "2xx", 300: "3xx", 499: "4xx", 500: "5xx", 999: "5xx"} {
		actual := statusClasses[getStatusClassIndex(status)]
		if actual != expected {
			t.Errorf("status %d has the class %s, expected %s", status, actual, expected)
		}
	}
}

type fixedResponseTransport struct{ response http.Response }

func (t *fixedResponseTransport) RoundTrip(*http.Request) (*http.Response, error) {
	return &t.response, nil
}

func BenchmarkMeasureRoundTrip(b *testing.B) {
	series := newUpstreamCollectors("test").newSeries("notes")
	transport := &fixedResponseTransport{http.Response{StatusCode: http.StatusOK, Body: http.NoBody}}
	b.ReportAllocs()
	for b.Loop() {
		resp, err := series.measureRoundTrip(transport, nil)
		if err != nil {
			b.Fatal(err)
		}
		resp.Body.Close()
	}
}
