package harness

import (
	"encoding/hex"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"

	otlpcollector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlpcommon "go.opentelemetry.io/proto/otlp/common/v1"
	otlptrace "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
)

// A Collector receives a fleet's spans by OTLP over HTTP.
type Collector struct {
	fleet *Fleet

	mu       sync.Mutex // guards payloads and spans
	payloads strings.Builder
	spans    Spans
}

// A Span is an exported span, with its ids in hexadecimal.
type Span struct {
	Name, Kind, Service               string
	TraceID, ID, ParentID, TraceState string
	LinkedIDs                         []string
	Attributes                        map[string]string
	IsError                           bool
}

// Spans are in the order of their export.
type Spans []Span

// EnableTracing adds the `tracing` directive to the fleet's sites, and starts their collector. When
// the test ends, it checks that no secret was exported.
func (f *Fleet) EnableTracing() *Collector {
	c := &Collector{fleet: f}
	server := httptest.NewServer(http.HandlerFunc(c.receiveExport))
	f.T.Cleanup(func() {
		server.Close()
		f.AssertNoSecret("the exported spans", c.Payloads())
	})
	f.SiteDirectives = "tracing"
	// With this delay, only the flush at exit exports spans.
	f.Env = append(f.Env, "OTEL_EXPORTER_OTLP_ENDPOINT="+server.URL, "OTEL_BSP_SCHEDULE_DELAY=3600000")
	return c
}

func (c *Collector) receiveExport(_ http.ResponseWriter, r *http.Request) {
	var export otlpcollector.ExportTraceServiceRequest
	payload, err := io.ReadAll(r.Body)
	if err == nil {
		err = proto.Unmarshal(payload, &export)
	}
	if err != nil {
		c.fleet.T.Errorf("decoding an export to %s: %v", r.URL.Path, err)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.payloads.Write(payload)
	for _, resource := range export.GetResourceSpans() {
		service := convertAttributes(resource.GetResource().GetAttributes())["service.name"]
		for _, scope := range resource.GetScopeSpans() {
			for _, span := range scope.GetSpans() {
				c.spans = append(c.spans, convertSpan(service, span))
			}
		}
	}
}

func convertSpan(service string, exported *otlptrace.Span) Span {
	span := Span{
		Name: exported.GetName(), Kind: strings.TrimPrefix(exported.GetKind().String(), "SPAN_KIND_"), Service: service,
		TraceID: hex.EncodeToString(exported.GetTraceId()), ID: hex.EncodeToString(exported.GetSpanId()),
		ParentID: hex.EncodeToString(exported.GetParentSpanId()), TraceState: exported.GetTraceState(),
		Attributes: convertAttributes(exported.GetAttributes()), IsError: exported.GetStatus().GetCode() == otlptrace.Status_STATUS_CODE_ERROR,
	}
	for _, link := range exported.GetLinks() {
		span.LinkedIDs = append(span.LinkedIDs, hex.EncodeToString(link.GetSpanId()))
	}
	return span
}

func convertAttributes(exported []*otlpcommon.KeyValue) map[string]string {
	attributes := map[string]string{}
	for _, attribute := range exported {
		attributes[attribute.GetKey()] = attribute.GetValue().GetStringValue()
		if number, isNumber := attribute.GetValue().GetValue().(*otlpcommon.AnyValue_IntValue); isNumber {
			attributes[attribute.GetKey()] = strconv.FormatInt(number.IntValue, 10)
		}
	}
	return attributes
}

// Payloads returns every byte that was exported. Protocol Buffers store strings verbatim.
func (c *Collector) Payloads() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.payloads.String()
}

// Spans returns the spans received so far.
func (c *Collector) Spans() Spans {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}

// Filter returns the spans for which matches returns true.
func (spans Spans) Filter(matches func(Span) bool) Spans {
	return slices.DeleteFunc(slices.Clone(spans), func(span Span) bool { return !matches(span) })
}

// ListPaths returns the names from the root to each span, joined by " > ".
func (spans Spans) ListPaths() (paths []string) {
	byID := map[string]Span{}
	for _, span := range spans {
		byID[span.ID] = span
	}
	for _, span := range spans {
		path := span.Name
		for parent := byID[span.ParentID]; parent.ID != ""; parent = byID[parent.ParentID] {
			path = parent.Name + " > " + path
		}
		paths = append(paths, path)
	}
	return paths
}
