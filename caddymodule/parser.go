package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/mcpsidecar/mcp-sidecar/internal/validation"
)

// A parser reads blocks of settings, and records the source lines of each.
type parser struct {
	dispenser *caddyfile.Dispenser
	lines     map[settingKey][]sourceLine
}

// A settingKey identifies one setting in one block, such as "upstream notes". With an empty
// setting, it identifies the line that opens the block.
type settingKey struct{ block, setting string }

type sourceLine struct {
	position string
	args     []string
}

// recordLine stores the current line, whose arguments are args.
func (p *parser) recordLine(key settingKey, args []string) {
	p.lines[key] = append(p.lines[key], sourceLine{fmt.Sprintf("%s:%d", p.dispenser.File(), p.dispenser.Line()), args})
}

// parseSection reads the arguments of the current line, and the block that follows it, if any.
func (p *parser) parseSection(declared section, args []string) error {
	p.recordLine(settingKey{declared.name, ""}, args)
	for i, arg := range args[len(args)-len(declared.arguments):] {
		if err := declared.arguments[i].parse([]string{arg}); err != nil {
			return p.dispenser.Err(err.Error())
		}
	}
	seen := map[string]bool{}
	nesting := p.dispenser.Nesting()
	for p.dispenser.NextBlock(nesting) {
		name := p.dispenser.Val()
		index := slices.IndexFunc(declared.settings, func(s setting) bool { return s.name() == name })
		if index < 0 {
			var names []string
			for _, s := range declared.settings {
				names = append(names, s.name())
			}
			return p.dispenser.Errf("%s has no setting %q; it has %s", cmp.Or(declared.name, appName), name, cmp.Or(strings.Join(names, ", "), "none"))
		}
		if seen[name] && !declared.settings[index].isRepeatable {
			return p.dispenser.Errf("%s is set twice; keep one", name)
		}
		seen[name] = true
		if err := p.parseSetting(declared.name, declared.settings[index]); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) parseSetting(sectionName string, s setting) error {
	args := p.dispenser.RemainingArgs()
	if !s.acceptsArgumentCount(len(args)) || slices.Contains(args, "") {
		return p.dispenser.Errf("write `%s`", s.usage)
	}
	p.recordLine(settingKey{sectionName, s.name()}, args)
	if err := s.parse(args); err != nil {
		return p.dispenser.Err(err.Error())
	}
	if s.getSections == nil {
		return nil
	}
	sections := s.getSections()
	return p.parseSection(sections[len(sections)-1], args)
}

// locateProblems returns problems as one error, each with its source line. Those that depend
// on the environment are deferred until the configuration is loaded.
func (p *parser) locateProblems(problems []validation.Problem) error {
	var errs []error
	for _, problem := range problems {
		key := settingKey{problem.Block, problem.Setting}
		lines := p.findLines(key)
		dependsOnPlaceholder := problem.Argument == "" && (hasPlaceholderLine(lines) || hasPlaceholderLine(p.findDependencyLines(key)))
		if problem.Environmental || dependsOnPlaceholder {
			continue
		}
		position := lines[len(lines)-1].position
		for _, line := range lines {
			if slices.Contains(line.args, problem.Argument) {
				position = line.position
			}
		}
		errs = append(errs, fmt.Errorf("%w, at %s", problem, position))
	}
	return errors.Join(errs...)
}

// findLines returns the lines of a setting, or else those that open its block.
func (p *parser) findLines(key settingKey) []sourceLine {
	for _, candidate := range []settingKey{key, {key.block, ""}, {"", key.block}} {
		if p.lines[candidate] != nil {
			return p.lines[candidate]
		}
	}
	return p.lines[settingKey{}]
}

// findDependencyLines returns the lines of another setting whose value decides whether key's is valid.
func (p *parser) findDependencyLines(key settingKey) []sourceLine {
	switch key.setting {
	case "client_document":
		return p.lines[settingKey{"", "public_url"}]
	case "scopes":
		return p.lines[settingKey{key.block, "max_scopes"}]
	case "client_cert":
		return p.lines[settingKey{key.block, "issuer"}]
	}
	return nil
}

func hasPlaceholderLine(lines []sourceLine) bool {
	return slices.ContainsFunc(lines, func(line sourceLine) bool { return slices.ContainsFunc(line.args, hasPlaceholder) })
}
