package harness

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
)

// A Sidecar is one running process of the built binary.
type Sidecar struct {
	*Process
	AgentAddress, ConnectAddress, OpsAddress string
	// Home is its HOME and TMPDIR, and holds its Caddyfile.
	Home string

	fleet       *Fleet
	client      *http.Client
	stopping    atomic.Bool
	reloadCount int
}

// NewSidecar picks a replica's addresses and writes its Caddyfile, but does not start it.
func (f *Fleet) NewSidecar() *Sidecar {
	t := f.T
	t.Helper()
	s := &Sidecar{fleet: f, client: &http.Client{Transport: f.Transport()},
		AgentAddress: Must(ReserveAddress())(t), ConnectAddress: Must(ReserveAddress())(t), OpsAddress: Must(ReserveAddress())(t),
		Home: Must(os.MkdirTemp("", "sidecar"))(t)} // short enough for a socket
	s.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	t.Cleanup(func() { os.RemoveAll(s.Home) })
	s.writeConfig()
	return s
}

// Start starts a replica, and waits until it serves.
func (f *Fleet) Start() *Sidecar {
	f.T.Helper()
	s := f.NewSidecar()
	s.Run("--config", s.ConfigPath())
	return s
}

// Run starts the replica with these arguments to `sidecar run`, and waits until it serves.
func (s *Sidecar) Run(args ...string) {
	f := s.fleet
	f.T.Helper()
	s.Process = Must(StartProcess(s.Command(append([]string{"run"}, args...)...)))(f.T)
	f.T.Cleanup(s.stopAndCheck)
	s.WaitForOutput(f.T, "serving initial configuration")
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sidecars = append(f.sidecars, s)
}

// Command returns a command of the binary, in this replica's environment.
func (s *Sidecar) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(BuildBinary(s.fleet.T), args...)
	cmd.Dir = s.Home
	cmd.Env = slices.Concat([]string{"HOME=" + s.Home, "TMPDIR=" + s.Home, "GORACE=atexit_sleep_ms=0"}, s.fleet.Env)
	return cmd
}

// ConfigPath returns the path of the replica's Caddyfile.
func (s *Sidecar) ConfigPath() string { return filepath.Join(s.Home, "Caddyfile") }

func (s *Sidecar) writeConfig() {
	f := s.fleet
	site := func(address, directives string) string {
		return fmt.Sprintf("http://%s {\nbind 127.0.0.1\nlog\n%s\n}\n", strings.TrimPrefix(address, "127.0.0.1"), directives)
	}
	text := fmt.Sprintf("{\n%s\nmcp_sidecar {\n%s\npublic_url %s\n%s\n%s\n}\n}\n", f.GlobalOptions, f.Store, f.PublicURL, f.BrowserUser, f.Upstreams) +
		site(s.AgentAddress, "mcp_proxy\n"+f.SiteDirectives) + site(s.ConnectAddress, "mcp_connect\n"+f.SiteDirectives) +
		site(s.OpsAddress, "metrics /metrics\nmcp_health")
	if err := os.WriteFile(s.ConfigPath(), []byte(text), 0o600); err != nil {
		f.T.Fatal(err)
	}
}

// Reload rewrites the replica's Caddyfile from the fleet's current configuration, and reloads it.
func (s *Sidecar) Reload() {
	s.fleet.T.Helper()
	s.writeConfig()
	s.reloadCount++
	s.Signal(syscall.SIGUSR1)
	if err := s.WaitForOutputCount("successfully reloaded config", s.reloadCount); err != nil {
		s.fleet.T.Fatal(err)
	}
	// Caddy logs the reload before its old listeners have closed, and they reset connections that they
	// have not accepted.
	for _, address := range []string{s.AgentAddress, s.ConnectAddress, s.OpsAddress} {
		WaitUntil(s.fleet.T, "the old listener to close", func() bool { return countListeners(address) <= 1 })
	}
	s.fleet.closeIdleConnections() // the old servers are closing them
}

// Terminate removes the replica from the ingress and sends SIGTERM, without waiting.
func (s *Sidecar) Terminate() {
	s.stopping.Store(true)
	s.Signal(syscall.SIGTERM)
}

// Stop calls Terminate, and expects a clean exit.
func (s *Sidecar) Stop() {
	s.fleet.T.Helper()
	s.fleet.closeIdleConnections()
	s.Terminate()
	Receive(s.fleet.T, s.Exited, "the sidecar to exit")
	if !s.Cmd.ProcessState.Success() {
		s.fleet.T.Errorf("the sidecar exited with %v", s.Cmd.ProcessState)
	}
}

// Kill removes the replica from the ingress and sends SIGKILL.
func (s *Sidecar) Kill() {
	s.stopping.Store(true)
	s.Process.Kill()
}

func (s *Sidecar) stopAndCheck() {
	f := s.fleet
	if !s.stopping.Load() {
		f.AssertNoSecret("the metrics", s.FetchMetrics())
		if s.SumMetric("unsaved_grants") > 0 && !f.SkipRotationChecks {
			f.T.Error("a grant is still unsaved")
		}
		defer s.Process.Kill()
		s.Stop()
	}
	s.Process.Kill()
	output := s.Output()
	f.AssertNoSecret("the log", output)
	for _, marker := range []string{"DATA RACE", "panic"} {
		if strings.Contains(output, marker) {
			f.T.Errorf("the log contains %q", marker)
		}
	}
	if f.T.Failed() {
		lines := slices.DeleteFunc(strings.Split(output, "\n"), func(line string) bool {
			return strings.HasPrefix(line, `{"level":"info"`) || strings.HasPrefix(line, `{"level":"warn"`) && !strings.Contains(line, "mcp_sidecar")
		})
		f.T.Logf("the log of the sidecar at %s:\n%s", s.AgentAddress, strings.Join(lines[max(0, len(lines)-100):], "\n"))
	}
}

// FetchMetrics returns the replica's /metrics.
func (s *Sidecar) FetchMetrics() string {
	s.fleet.T.Helper()
	return s.Do(http.MethodGet, "http://"+s.OpsAddress+"/metrics", "").Body
}

// SumMetric sums the series of mcp_sidecar_<name> that have all the labels, each given as
// name="value". There must be at least one.
func (s *Sidecar) SumMetric(name string, labels ...string) (sum float64) {
	t, found := s.fleet.T, false
	t.Helper()
	for line := range strings.Lines(s.FetchMetrics()) {
		series, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		metric, seriesLabels, _ := strings.Cut(series, "{")
		if metric == "mcp_sidecar_"+name && !slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(seriesLabels, label) }) {
			sum, found = sum+Must(strconv.ParseFloat(value, 64))(t), true
		}
	}
	if !found {
		t.Fatalf("there is no metric %s%v", name, labels)
	}
	return sum
}
