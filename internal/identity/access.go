package identity

import (
	"maps"
	"slices"
)

// AccessRules are the requirements of each upstream that has any, by the upstream's name.
type AccessRules map[string][]Requirement

// listUsedClaims returns every claim that the rules read.
func (a AccessRules) listUsedClaims() []string {
	return listRequiredClaims(slices.Concat(slices.Collect(maps.Values(a))...))
}

// listDeniedUpstreams returns the upstreams whose requirements c does not meet.
func (a AccessRules) listDeniedUpstreams(c claims) (denied []string) {
	for upstream, requirements := range a {
		if err := c.checkRequirements(requirements); err != nil {
			denied = append(denied, upstream)
		}
	}
	return denied
}
