// Package validation collects the problems of a configuration, so that all of them are
// reported at once.
package validation

import (
	"errors"
	"fmt"
	"strings"
)

// A Problem is a setting that cannot work, with its fix.
type Problem struct {
	// Block contains the setting, such as "upstream notes". It is empty at the top level.
	Block   string
	Setting string
	Fix     string
	// Argument identifies one occurrence of a repeatable setting. It may be a secret, so it
	// is not part of the message.
	Argument string
	// Environmental marks a problem with a file or a variable, which a machine that only
	// adapts a Caddyfile need not have.
	Environmental bool
}

func (p Problem) Error() string { return strings.TrimSpace(p.Block+" "+p.Setting) + ": " + p.Fix }

// A Collector adds problems to a list, which it shares with the collectors of its blocks.
type Collector struct {
	block    string
	problems *[]Problem
}

// NewCollector returns a collector for the top level, with an empty list.
func NewCollector() Collector { return Collector{problems: new([]Problem)} }

// ForBlock returns the collector for the settings in block.
func (c Collector) ForBlock(block string) Collector { return Collector{block, c.problems} }

// Add adds problems, in the collector's block.
func (c Collector) Add(problems ...Problem) {
	for _, problem := range problems {
		problem.Block = c.block
		*c.problems = append(*c.problems, problem)
	}
}

// AddIf adds a problem with a formatted fix, if invalid.
func (c Collector) AddIf(invalid bool, setting, fixFormat string, args ...any) {
	if invalid {
		c.Add(Problem{Setting: setting, Fix: fmt.Sprintf(fixFormat, args...)})
	}
}

// Problems returns all that have been added, in any block.
func (c Collector) Problems() []Problem { return *c.problems }

// Err returns the problems as one error, or nil if there is none.
func (c Collector) Err() error {
	var errs []error
	for _, problem := range c.Problems() {
		errs = append(errs, problem)
	}
	return errors.Join(errs...)
}
