//go:build deploy

package deploy

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"go.yaml.in/yaml/v3"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

// A panelQuery is one query of a panel, as Grafana sends it with every variable set to All.
type panelQuery struct{ title, expr, legend string }

func loadPanelQueries(t *testing.T) (queries []panelQuery) {
	t.Helper()
	d, panels := loadDashboard(t)
	var replacements []string
	for _, variable := range d.Templating.List[1:] {
		replacements = append(replacements, "$"+variable.Name, *variable.AllValue)
	}
	variables := strings.NewReplacer(replacements...)
	for _, panel := range panels {
		for _, target := range panel.Targets {
			query := target.(*prometheus.Dataquery)
			expr := strings.ReplaceAll(variables.Replace(query.Expr), "$__rate_interval", computeMinRateInterval(t, query).String())
			queries = append(queries, panelQuery{*panel.Title, expr, *query.LegendFormat})
		}
	}
	return queries
}

// computeMinRateInterval returns the smallest $__rate_interval that Grafana uses for query.
func computeMinRateInterval(t *testing.T, query *prometheus.Dataquery) time.Duration {
	t.Helper()
	const defaultScrapeInterval = 15 * time.Second
	if query.Interval == nil {
		return 4 * defaultScrapeInterval
	}
	return 4 * harness.Must(time.ParseDuration(*query.Interval))(t)
}

type inputSeries struct{ Series, Values string }

// A queryCheck passes if expr returns a sample, or if it returns none and isEmptyExpected is set.
type queryCheck struct {
	expr            string
	isEmptyExpected bool
}

// runQueryChecks has promtool evaluate checks between two samples of series, which are a minute apart.
func runQueryChecks(t *testing.T, series []inputSeries, checks []queryCheck) {
	t.Helper()
	type object = map[string]any
	var cases []object
	for _, check := range checks {
		testCase := object{"expr": check.expr, "eval_time": "10m30s"}
		if !check.isEmptyExpected {
			testCase["expr"] = "group(" + check.expr + ")"
			testCase["exp_samples"] = []object{{"labels": "{}", "value": 1}}
		}
		cases = append(cases, testCase)
	}
	file := object{"tests": []object{{"interval": "1m", "input_series": series, "promql_expr_test": cases}}}
	mustRunCommand(t, "promtool", "test", "rules", harness.WriteFile(t, "cases.yaml", string(harness.Must(yaml.Marshal(file))(t))))
}

// Every series of a real sidecar increases, in two namespaces that have the same two jobs.
func TestPanelsShowNamedSeriesAtAOneMinuteScrapeInterval(t *testing.T) {
	t.Parallel()
	var series []inputSeries
	for _, match := range regexp.MustCompile(`(?m)^(mcp_sidecar_\w+)(?:\{(.*)\})? `).FindAllStringSubmatch(harness.NewFleet(t).Start().FetchMetrics(), -1) {
		for _, agent := range []string{`namespace="a", job="a"`, `namespace="a", job="b"`, `namespace="b", job="a"`, `namespace="b", job="b"`} {
			labels := strings.ReplaceAll(match[2], `upstream=""`, "") // Prometheus drops an empty label
			series = append(series, inputSeries{match[1] + "{" + agent + "," + strings.Trim(labels, ",") + "}", "0+1x10"})
		}
	}

	var checks []queryCheck
	for _, query := range loadPanelQueries(t) {
		var labels []string
		for _, match := range regexp.MustCompile(`\{\{(\w+)\}\}`).FindAllStringSubmatch(query.legend, -1) {
			labels = append(labels, match[1])
			seriesWithoutLabel := fmt.Sprintf("(%s) and on (%s) vector(1)", query.expr, match[1])
			checks = append(checks, queryCheck{expr: seriesWithoutLabel, isEmptyExpected: true})
		}
		if !slices.Contains(labels, "namespace") || !slices.Contains(labels, "job") {
			t.Errorf("the legend %q of %q must contain the namespace and the job", query.legend, query.title)
		}
		if strings.Count(query.expr, "mcp_sidecar_") != strings.Count(query.expr, `{namespace=~".*", job=~".*"`) {
			t.Errorf("a selector of %q ignores the namespace or job variable: %s", query.title, query.expr)
		}
		duplicateLegends := fmt.Sprintf("count by (%s) (%s) > 1", strings.Join(labels, ", "), query.expr)
		checks = append(checks, queryCheck{expr: query.expr}, queryCheck{expr: duplicateLegends, isEmptyExpected: true})
	}
	runQueryChecks(t, series, checks)
}

func findPanelExpr(t *testing.T, title string) string {
	t.Helper()
	queries := loadPanelQueries(t)
	index := slices.IndexFunc(queries, func(query panelQuery) bool { return query.title == title })
	if index < 0 {
		t.Fatalf("no panel has the title %q", title)
	}
	return queries[index].expr
}

func TestFailurePanelsShowTheFailingJob(t *testing.T) {
	t.Parallel()
	series := []inputSeries{
		{`mcp_sidecar_requests_total{job="busy", outcome="unknown_upstream"}`, "0x8 1x1"},
		{`mcp_sidecar_requests_total{job="busy", upstream="notes", outcome="forwarded"}`, "0+1000x10"},
		{`mcp_sidecar_requests_total{job="busy", upstream="notes", outcome="denied"}`, "0+9000x10"},
		{`mcp_sidecar_upstream_responses_total{job="busy", upstream="notes", code="2xx"}`, "0+1000x10"},
		{`mcp_sidecar_requests_total{job="failing", upstream="notes", outcome="forwarded"}`, "0+1x10"},
		{`mcp_sidecar_requests_total{job="failing", upstream="notes", outcome="internal_error"}`, "0+1x10"},
		{`mcp_sidecar_upstream_responses_total{job="failing", upstream="notes", code="5xx"}`, "0+1x10"},
		{`expected_labels{job="failing", upstream="notes"}`, "1x10"},
	}
	runQueryChecks(t, series, []queryCheck{
		{expr: findPanelExpr(t, "Failed calls") + " == 0.5 and expected_labels"},
		{expr: findPanelExpr(t, "Server errors") + " == 1 and expected_labels"},
	})
}

// The panel lists the failures, so it would omit a new outcome.
func TestFailedCallsPanelClassifiesEveryOutcome(t *testing.T) {
	t.Parallel()
	nonFailures := []string{"forwarded", "abandoned", "consent_required", "scope_required", "denied"}
	failures := strings.Split(regexp.MustCompile(`outcome=~"(.*?)"`).FindStringSubmatch(findPanelExpr(t, "Failed calls"))[1], "|")
	for _, match := range regexp.MustCompile(`mcp_sidecar_requests_total\{outcome="(\w+)"`).FindAllStringSubmatch(harness.NewFleet(t).Start().FetchMetrics(), -1) {
		if slices.Contains(failures, match[1]) == slices.Contains(nonFailures, match[1]) {
			t.Errorf("the outcome %s must be in exactly one of %q and %q", match[1], failures, nonFailures)
		}
	}
}
