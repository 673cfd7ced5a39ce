package harness

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"
)

// A Process is a program whose output can be waited for.
type Process struct {
	Cmd *exec.Cmd
	// Exited closes when the process has exited.
	Exited chan struct{}

	mu            sync.Mutex
	output        bytes.Buffer
	outputChanged chan struct{}
}

// StartProcess runs cmd, capturing its stdout and stderr.
func StartProcess(cmd *exec.Cmd) (*Process, error) {
	p := &Process{Cmd: cmd, Exited: make(chan struct{}), outputChanged: make(chan struct{})}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = p, p, time.Second
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // ProcessState has the result
		close(p.Exited)
	}()
	return p, nil
}

func (p *Process) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	close(p.outputChanged)
	p.outputChanged = make(chan struct{})
	return p.output.Write(text)
}

// Output returns all that the process has printed.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// WaitForOutputCount waits until the process has printed text at least count times.
func (p *Process) WaitForOutputCount(text string, count int) error {
	for deadline, exited := time.After(WaitTimeout), false; ; {
		p.mu.Lock()
		found, grew := strings.Count(p.output.String(), text), p.outputChanged
		p.mu.Unlock()
		if found >= count {
			return nil
		}
		if exited {
			return fmt.Errorf("%s exited before printing %q:\n%s", p.Cmd.Path, text, p.Output())
		}
		select {
		case <-grew:
		case <-p.Exited:
			exited = true
		case <-deadline:
			return fmt.Errorf("%s did not print %q within %s:\n%s", p.Cmd.Path, text, WaitTimeout, p.Output())
		}
	}
}

// WaitForOutput waits until the process has printed text.
func (p *Process) WaitForOutput(t testing.TB, text string) {
	t.Helper()
	if err := p.WaitForOutputCount(text, 1); err != nil {
		t.Fatal(err)
	}
}

// Signal sends a signal, unless the process has exited.
func (p *Process) Signal(signal os.Signal) {
	err := p.Cmd.Process.Signal(signal)
	if err != nil && !errors.Is(err, os.ErrProcessDone) {
		panic(err)
	}
}

// Kill sends SIGKILL, and waits for the process to exit.
func (p *Process) Kill() {
	p.Signal(os.Kill)
	<-p.Exited
}
