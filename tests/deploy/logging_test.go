//go:build deploy

package deploy

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

func TestChartSetsPolicyAuditAndAccessLog(t *testing.T) {
	t.Parallel()
	_, configured := renderChart(t, "--values=testdata/policy.yaml").findConfigMapFile(t, "Caddyfile")
	validateCaddyfile(t, configured)
	_, minimal := renderChart(t).findConfigMapFile(t, "Caddyfile")
	for _, line := range []string{"audit calls", "log {", "allow_tools read_* search", "deny_tools *_secrets", "require groups finance"} {
		if strings.Count(configured, line) != 1 || strings.Contains(minimal, line) {
			t.Errorf("expected %q once in the first Caddyfile, and not in the second:\n%s\n%s", line, configured, minimal)
		}
	}
}

// TestChartAccessLogOmitsHeaders runs the chart's agent site in a sidecar of the test harness.
func TestChartAccessLogOmitsHeaders(t *testing.T) {
	t.Parallel()
	_, rendered := renderChart(t, "--set=accessLog.enabled=true").findConfigMapFile(t, "Caddyfile")
	directives := regexp.MustCompile(`(?s)bind 127.0.0.1\n.*?mcp_proxy`).FindString(rendered)
	f := harness.NewFleetOn(t, nil)
	f.Notes.SetOptions(servers.MCPOptions{PublicMethods: []string{"*"}})
	s := f.NewSidecar()
	caddyfile := strings.Replace(string(harness.Must(os.ReadFile(s.ConfigPath()))(t)), "bind 127.0.0.1\nlog\nmcp_proxy", directives, 1)
	s.Run("--config", harness.WriteFile(t, "Caddyfile", caddyfile))

	const initialize = `{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"agent","version":"1"}}}`
	sessionID := s.Post("alice", initialize).Header.Get("Mcp-Session-Id")
	header := []string{"X-End-User", "alice", "Mcp-Session-Id", sessionID}
	for _, name := range []string{"Authorization", "Cookie", "X-Api-Key", "Mcp-Param-Region"} {
		header = append(header, name, fmt.Sprint(servers.SecretPrefix, name))
	}
	s.Do(http.MethodDelete, s.URL("/notes"), "", header...)
	if err := s.WaitForOutputCount(`"user_id":"alice"`, 2); err != nil {
		t.Fatal(err)
	}
	f.AssertNoSecret("the access log", s.Output())
	if strings.Contains(s.Output(), sessionID) {
		t.Errorf("the session id %q is empty or in the access log:\n%s", sessionID, s.Output())
	}
}
