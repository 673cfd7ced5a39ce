//go:build deploy

package deploy

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/grafana/grafana-foundation-sdk/go/prometheus"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

var realTime = flag.Bool("real-time", false, "use the alerts' real `for` durations, which takes minutes")

type sample struct {
	Metric map[string]string
	Value  [2]any // the time, and the number as text
}

type prometheusServer struct {
	t       *testing.T
	address string
}

func startPrometheus(t *testing.T, sidecars []*harness.Sidecar) prometheusServer {
	rules := loadAlertRules(t)
	for _, alert := range rules.listAlerts() {
		if !*realTime {
			alert.For = "2s"
		}
	}
	var targets []string
	for _, s := range sidecars {
		targets = append(targets, s.OpsAddress)
	}
	config := harness.WriteFile(t, "prometheus.yaml", fmt.Sprintf(`
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs:
  - job_name: my-agent
    static_configs: [{targets: %s, labels: {namespace: agents}}]
`, rules.writeFile(t), harness.Must(json.Marshal(targets))(t)))
	p := prometheusServer{t, harness.Must(harness.ReserveAddress())(t)}
	process := harness.Must(harness.StartProcess(exec.Command(harness.RequireTool(t, "prometheus"),
		"--config.file="+config, "--storage.tsdb.path="+t.TempDir(), "--web.listen-address="+p.address)))(t)
	t.Cleanup(process.Kill)
	process.WaitForOutput(t, "Server is ready to receive web requests")
	p.waitForSeries("the first scrapes", fmt.Sprint("sum(up) == ", len(sidecars)))
	return p
}

func (p prometheusServer) query(expr string) []sample {
	p.t.Helper()
	resp := harness.Must(http.PostForm("http://"+p.address+"/api/v1/query", url.Values{"query": {expr}}))(p.t)
	defer resp.Body.Close()
	var reply struct {
		Error string
		Data  struct{ Result []sample }
	}
	err := json.NewDecoder(resp.Body).Decode(&reply)
	if err != nil || reply.Error != "" {
		p.t.Fatalf("%s: %v %s", expr, err, reply.Error)
	}
	return slices.DeleteFunc(reply.Data.Result, func(s sample) bool {
		return math.IsNaN(harness.Must(strconv.ParseFloat(s.Value[1].(string), 64))(p.t))
	})
}

func (p prometheusServer) waitForSeries(description, expr string) {
	p.t.Helper()
	timeout := harness.WaitTimeout
	if *realTime {
		timeout += 7 * time.Minute
	}
	for deadline := time.Now().Add(timeout); len(p.query(expr)) == 0; <-time.After(250 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.t.Fatalf("timed out after %s waiting for %s: %s\nThe alerts are %v", timeout, description, expr, p.query("ALERTS"))
		}
	}
}

// Two upstreams receive calls on two replicas. Then one of them starts to require another audience.
func TestRefreshStormFiresAlerts(t *testing.T) {
	t.Parallel()
	f := harness.NewFleet(t)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	healthy := f.NewMCP(f.NewIssuer())
	healthy.SetOptions(servers.MCPOptions{Stateless: true})
	f.Upstreams += "upstream healthy " + healthy.Endpoint()
	sidecars := []*harness.Sidecar{f.Start(), f.Start()}
	p := startPrometheus(t, sidecars)

	const users = 60 // enough to exhaust the refresh permits of both replicas
	sidecars[0].Connect("0")
	f.Issuer.InvalidateAccessTokens() // healthy traffic has an occasional 401
	for user := 1; user < users; user++ {
		sidecars[0].Connect(fmt.Sprint(user))
	}
	sidecars[0].ConnectTo("healthy", "0")

	// Healthy traffic also has an occasional 500, and a request for no upstream.
	f.Notes.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusInternalServerError, ""))
	sidecars[0].Post("0", harness.FormatToolCall("whoami"))
	f.Notes.Intercept(servers.MCPPath, nil)
	sidecars[0].Do(http.MethodGet, sidecars[0].URL("/"), "")

	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	load.Go(func() {
		for i, tick := 0, time.Tick(25*time.Millisecond); ctx.Err() == nil; i++ {
			<-tick
			s := sidecars[i%len(sidecars)]
			for upstream, user := range map[string]int{"/notes": i % users, "/healthy": 0} {
				if _, err := s.TryDo(http.MethodPost, s.URL(upstream), harness.FormatToolCall("whoami"), "X-End-User", fmt.Sprint(user)); err != nil {
					t.Error(err)
				}
			}
		}
	})
	p.waitForSeries("healthy traffic", `sum(mcp_sidecar_requests_total{upstream="notes", outcome="forwarded"}) > 200`)
	raised := p.query("count_over_time(ALERTS[1h])")
	if len(raised) > 0 {
		t.Errorf("healthy traffic raised %v", raised)
	}

	startTime := time.Now()
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true, Audience: "https://other.example"})
	for _, alert := range []string{"MCPSidecarRefreshStorm", "MCPSidecarWrongAudience"} {
		p.waitForSeries(alert, `ALERTS{alertname="`+alert+`", alertstate="firing", namespace="agents", upstream="notes"}`)
		t.Logf("%s is firing %s into the storm", alert, time.Since(startTime).Round(time.Second))
	}
	p.waitForSeries("the breakers", `sum(mcp_sidecar_breaker_open) > 0`)
	others := p.query(`count_over_time(ALERTS{upstream!="notes"}[1h]) or count_over_time(ALERTS{alertname!~".*(RefreshStorm|WrongAudience)"}[1h])`)
	if len(others) > 0 {
		t.Errorf("the storm also raised %v", others)
	}
	checkDashboard(t, p)
}

// One server responds with 500, and another stops listening. Every call precedes the first scrape.
func TestFailingServersFireAnAlert(t *testing.T) {
	t.Parallel()
	f := harness.NewFleet(t)
	failing, unreachable := f.NewMCP(f.Issuer), f.NewMCP(f.Issuer)
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	f.Upstreams += "upstream failing " + failing.Endpoint() + "\nupstream unreachable " + unreachable.Endpoint()
	s := f.Start()
	upstreams := []string{"notes", "failing", "unreachable"}
	for _, upstream := range upstreams {
		s.ConnectTo(upstream, "alice")
	}
	failing.Intercept(servers.MCPPath, servers.ReplyWith(http.StatusInternalServerError, ""))
	unreachable.Close()
	for _, upstream := range slices.Repeat(upstreams, 3) {
		s.Do(http.MethodPost, s.URL("/"+upstream), harness.FormatToolCall("whoami"), "X-End-User", "alice")
	}

	p := startPrometheus(t, []*harness.Sidecar{s})
	for _, upstream := range upstreams[1:] {
		p.waitForSeries("the alert for "+upstream, `ALERTS{alertname="MCPSidecarUpstreamFailing", alertstate="firing", upstream="`+upstream+`"}`)
	}
	others := p.query(`count_over_time(ALERTS{upstream="notes"}[1h]) or count_over_time(ALERTS{alertname!="MCPSidecarUpstreamFailing"}[1h])`)
	if len(others) > 0 {
		t.Errorf("the failing servers also raised %v", others)
	}
}

func checkDashboard(t *testing.T, p prometheusServer) {
	variables := strings.NewReplacer("$namespace", "agents", "$job", "my-agent", "$upstream", ".+", "$__rate_interval", "10m")
	d, panels := loadDashboard(t)
	for _, panel := range panels {
		for _, target := range panel.Targets {
			expr := variables.Replace(target.(*prometheus.Dataquery).Expr)
			samples := p.query(expr)
			if len(samples) == 0 {
				t.Errorf("%q has no data: %s", *panel.Title, expr)
			} else if strings.HasPrefix(expr, "topk") && strings.Contains(expr, "upstream") && samples[0].Metric["upstream"] != "notes" {
				t.Errorf("%q ranks another upstream first: %v", *panel.Title, samples)
			}
		}
	}
	for _, variable := range d.Templating.List[1:] {
		series := strings.TrimSuffix(strings.TrimPrefix(*variable.Query.String, "label_values("), ", "+variable.Name+")")
		samples := p.query(variables.Replace(series))
		if len(samples) == 0 || samples[0].Metric[variable.Name] == "" {
			t.Errorf("the variable %s has no values", variable.Name)
		}
	}
}
