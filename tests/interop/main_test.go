//go:build interop

// Package interop tests the built binary against software that others wrote: SDKs,
// agent frameworks, MCP servers, issuers and a sign-in proxy. Run `make interop`.
package interop

import (
	"bufio"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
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

const peersDirectory = "tests/interop/peers/"

// newNodeCommand returns the command for a script, given relative to the repository root. It
// inherits no environment, so no key or tracing setting, and is restricted to loopback.
func newNodeCommand(t *testing.T, script string, args ...string) *exec.Cmd {
	t.Helper()
	flags := []string{"--import", filepath.Join(harness.RepositoryRoot(), peersDirectory, "loopback.js"), filepath.Join(harness.RepositoryRoot(), script)}
	cmd := exec.Command(harness.RequireTool(t, "node"), slices.Concat(flags, args)...)
	cmd.Env = []string{}
	return cmd
}

// newPythonCommand is the equivalent of newNodeCommand for a Python script.
func newPythonCommand(t *testing.T, script string, args ...string) *exec.Cmd {
	t.Helper()
	flags := []string{"-B", filepath.Join(harness.RepositoryRoot(), peersDirectory, "loopback.py"), filepath.Join(harness.RepositoryRoot(), script)}
	cmd := exec.Command(harness.RequireTool(t, "python"), slices.Concat(flags, args)...)
	cmd.Dir = t.TempDir()
	cmd.Env = []string{"HOME=" + cmd.Dir, "FASTMCP_CHECK_FOR_UPDATES=off"}
	return cmd
}

// startServer runs a server until the test ends, and waits for it to print ready.
func startServer(t *testing.T, cmd *exec.Cmd, ready string) {
	t.Helper()
	process := harness.Must(harness.StartProcess(cmd))(t)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("the output of %v:\n%s", cmd.Args, process.Output())
		}
	})
	process.WaitForOutput(t, ready)
}

// A lineClient talks to a subprocess that prints one line for each line of input.
type lineClient struct {
	t           *testing.T
	input       io.Writer
	outputLines <-chan string
}

// startLineClient starts a program, which must exit cleanly once its input ends.
func startLineClient(t *testing.T, cmd *exec.Cmd) lineClient {
	t.Helper()
	input, output := harness.Must(cmd.StdinPipe())(t), harness.Must(cmd.StdoutPipe())(t)
	cmd.Stderr = t.Output()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	outputLines, exit := make(chan string, 100), make(chan error, 1)
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			outputLines <- lines.Text()
		}
		close(outputLines)
		exit <- cmd.Wait()
	}()
	t.Cleanup(func() {
		defer cmd.Process.Kill() //nolint:errcheck // it has exited, unless the wait timed out
		input.Close()
		if err := harness.Receive(t, exit, "a client to exit"); err != nil {
			t.Errorf("%v exited with %v", cmd.Args, err)
		}
	})
	return lineClient{t, input, outputLines}
}

func (c lineClient) sendLine(line string) string {
	c.t.Helper()
	harness.Must(fmt.Fprintln(c.input, line))(c.t)
	return harness.Receive(c.t, c.outputLines, "the response to "+line)
}

// assertEqual compares two values by their fmt.Sprint output, so a nil slice equals an empty one.
func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if fmt.Sprint(actual) != fmt.Sprint(expected) {
		t.Fatalf("%s = %v, expected %v", description, actual, expected)
	}
}
