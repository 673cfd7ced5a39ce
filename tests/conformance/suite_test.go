//go:build conformance

// Package conformance runs the built binary against the auth scenarios of the official MCP
// conformance suite. The suite runs the servers and evaluates the checks. The driver acts as the
// operator, the agent and the browser, and has no OAuth code.
package conformance

import (
	"encoding/json"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
)

const scenarioCount = 33

var (
	scenarioFilter = flag.String("scenario", "", "run only the named scenario")
	passedCount    atomic.Int32
)

func TestMain(m *testing.M) {
	code := m.Run()
	fmt.Printf("conformance: %d/%d\n", passedCount.Load(), scenarioCount)
	if passedCount.Load() != scenarioCount && *scenarioFilter == "" {
		code = 1
	}
	os.Exit(code)
}

func TestConformance(t *testing.T) {
	for _, link := range harness.Must(net.Interfaces())(t) {
		if link.Flags&net.FlagUp != 0 && link.Flags&net.FlagLoopback == 0 {
			t.Fatalf("the suite's servers would listen on %s; run this with `make conformance`", link.Name)
		}
	}
	harness.BuildBinary(t) // before any scenario's timeout starts
	vault := harness.NewDedicatedVault(t)
	listing := harness.Must(newSuiteCommand(t, "list", "--client").Output())(t)
	for _, name := range regexp.MustCompile(`auth/\S+`).FindAllString(string(listing), -1) {
		if *scenarioFilter != "" && name != *scenarioFilter {
			continue
		}
		t.Run(strings.TrimPrefix(name, "auth/"), func(t *testing.T) {
			t.Parallel()
			var checkCount int
			t.Cleanup(func() { // after the fleet's own checks
				if checkCount > 0 && !t.Failed() {
					passedCount.Add(1)
					fmt.Printf("ok  %s (%d checks)\n", name, checkCount)
				}
			})
			checkCount = runScenario(t, name, func(s scenario) { driveScenario(t, harness.NewFleetOn(t, vault), s) })
		})
	}
}

func newSuiteCommand(t *testing.T, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), harness.RequireTool(t, "node"), append([]string{"node_modules/.bin/conformance"}, args...)...)
}

// A scenario holds the parameters that the suite passes to a client.
type scenario struct {
	Name     string
	URL      string
	Revision string
	Context  credentials
}

// runScenario starts a scenario in the suite, passes it to drive, and returns the number of passed checks.
func runScenario(t *testing.T, name string, drive func(scenario)) int {
	scenarios, driverDone := make(chan scenario, 1), make(chan struct{})
	driver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		s := scenario{Name: name}
		if err := json.NewDecoder(r.Body).Decode(&s); err != nil {
			t.Error(err)
		}
		scenarios <- s
		<-driverDone
	}))
	defer driver.Close()

	resultDirectory := t.TempDir()
	cmd := newSuiteCommand(t, "client", "--scenario", name, "--command", "node client.js", "--timeout", "240000", "--output-dir", resultDirectory)
	cmd.Env = append(os.Environ(), "DRIVER_URL="+driver.URL)
	suiteProcess := harness.Must(harness.StartProcess(cmd))(t)
	func() {
		defer close(driverDone)
		drive(harness.Receive(t, scenarios, "the suite to start the scenario"))
	}()
	harness.Receive(t, suiteProcess.Exited, "the suite to exit")
	if !cmd.ProcessState.Success() {
		t.Errorf("the suite exited with %v:\n%s", cmd.ProcessState, suiteProcess.Output())
	}
	return countSuccesses(t, resultDirectory)
}

func countSuccesses(t *testing.T, resultDirectory string) (successes int) {
	files := harness.Must(filepath.Glob(filepath.Join(resultDirectory, "auth", "*", "checks.json")))(t)
	if len(files) != 1 {
		t.Fatalf("result files = %q, expected exactly one", files)
	}
	var checks []struct{ ID, Status, Description string }
	if err := json.Unmarshal(harness.Must(os.ReadFile(files[0]))(t), &checks); err != nil {
		t.Fatal(err)
	}
	for _, check := range checks {
		switch check.Status {
		case "SUCCESS":
			successes++
		case "INFO":
		default:
			t.Errorf("%s %s: %s", check.Status, check.ID, check.Description)
		}
	}
	if successes == 0 {
		t.Error("the suite passed no check")
	}
	return successes
}
