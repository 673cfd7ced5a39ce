// Package tests holds the black-box tests: the built binary and a real Vault,
// between real SDKs and a strict issuer. They do not depend on its internals.
package tests

import (
	"fmt"
	"strings"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// newFleet also marks the test as parallel.
func newFleet(t *testing.T) *harness.Fleet {
	t.Helper()
	t.Parallel()
	return harness.NewFleet(t)
}

// assertEqual compares two values by their fmt.Sprint output, so a nil slice equals an empty one.
func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if fmt.Sprint(actual) != fmt.Sprint(expected) {
		t.Errorf("%s = %v, expected %v", description, actual, expected)
	}
}

func assertContains(t *testing.T, description, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%s does not contain %q:\n%s", description, part, text)
		}
	}
}

func assertNotContains(t *testing.T, description, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if i := strings.Index(text, part); i >= 0 {
			t.Errorf("%s contains %q: …%s…", description, part, text[max(0, i-200):min(len(text), i+200)])
		}
	}
}

func last[T any](list []T) T { return list[len(list)-1] }
