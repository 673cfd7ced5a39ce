package cli

import (
	"fmt"
	"io"

	"github.com/mcpsidecar/mcp-sidecar/internal/inspect"
	"github.com/mcpsidecar/mcp-sidecar/internal/toolpolicy"
)

// A toolReport is what an upstream's policy decides for each of its server's tools.
type toolReport struct {
	Tools             []toolDecision `json:"tools,omitzero"` // nil if they were not listed
	UnmatchedPatterns []string       `json:"unmatched_patterns,omitempty"`
}

type toolDecision struct {
	Name      string `json:"name"`
	IsAllowed bool   `json:"allowed"`
}

// buildToolReport applies policy, which may be nil, to names before they are redacted.
func buildToolReport(names []string, policy *toolpolicy.Policy, redactSecrets func(string) string) toolReport {
	report := toolReport{Tools: []toolDecision{}, UnmatchedPatterns: policy.ListUnmatchedPatterns(names)}
	for _, name := range names {
		isAllowed := policy == nil || policy.Allows(name) && inspect.IsPlainName(name)
		report.Tools = append(report.Tools, toolDecision{redactSecrets(name), isAllowed})
	}
	return report
}

func (r toolReport) printTools(out io.Writer) {
	if r.Tools == nil {
		return
	}
	fmt.Fprintf(out, "%-13s %d\n", "Tools:", len(r.Tools))
	for _, tool := range r.Tools {
		decision := "denied"
		if tool.IsAllowed {
			decision = "allowed"
		}
		fmt.Fprintf(out, "  %-8s %s\n", decision, formatCell(tool.Name))
	}
}
