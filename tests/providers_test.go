package tests

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

func TestProviderBlocksAreAccepted(t *testing.T) {
	t.Parallel()
	page := string(harness.Must(os.ReadFile(filepath.Join(harness.RepositoryRoot(), "docs", "providers.md")))(t))
	blocks := regexp.MustCompile("(?s)```caddyfile\n(upstream (\\S+) (\\S+).*?)```").FindAllStringSubmatch(page, -1)
	if expected := strings.Count(page, "\nupstream "); len(blocks) != expected || expected == 0 {
		t.Fatalf("found %d blocks for %d upstreams", len(blocks), expected)
	}

	// adapt makes no request, so the real hosts in the blocks are never dialled.
	f := harness.NewFleetOn(t, nil)
	f.Upstreams = ""
	for _, block := range blocks {
		f.Upstreams += block[1]
	}
	s := f.NewSidecar()
	adapted, err := s.Command("adapt", "--config", s.ConfigPath()).CombinedOutput()
	if err != nil {
		t.Fatalf("adapt: %v\n%s", err, adapted)
	}
	for _, block := range blocks {
		assertContains(t, "the adapted configuration", string(adapted), `"name":"`+block[2]+`"`, `"url":"`+block[3]+`"`)
	}
}
