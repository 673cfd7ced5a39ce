package mcpversion

import (
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestReadDiscoverResponse(t *testing.T) {
	for _, c := range []struct {
		status                      int
		contentType, body, expected string
	}{
		{200, "application/json", `{"result":{"supportedVersions":["2027-03-01","2026-07-28","2025-11-25"]}}`, FirstStateless},
		{200, "text/event-stream", "id: 1\ndata:\n\ndata: {\"result\":{\"supportedVersions\":[\"2027-03-01\"]}}\r\n\r\n", "2027-03-01"},
		{400, "application/json", `{"error":{"code":-32022,"data":{"supported":["2027-03-01"]}}}`, "2027-03-01"},
		{200, "application/json", `{"result":{"supportedVersions":["draft","2025-06-18"]}}`, LastWithSessions},
		{200, "application/json", `{"error":{"code":-32601}}`, LastWithSessions},
		{400, "text/plain", "no session", LastWithSessions},
		{200, "text/html", "<html>", ""},
		{401, "application/json", `{"error":{}}`, ""},
		{503, "application/json", `{"error":{}}`, ""},
	} {
		actual := ReadDiscoverResponse(&http.Response{StatusCode: c.status, Header: http.Header{"Content-Type": {c.contentType}}, Body: io.NopCloser(strings.NewReader(c.body))})
		if actual != c.expected {
			t.Errorf("version for %d %q = %q, expected %q", c.status, c.body, actual, c.expected)
		}
	}
}
