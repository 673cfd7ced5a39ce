package harness

import "slices"

// RemoveFromIngress makes the other replicas serve every browser request.
func (s *Sidecar) RemoveFromIngress() {
	s.fleet.mu.Lock()
	defer s.fleet.mu.Unlock()
	s.fleet.sidecars = slices.DeleteFunc(s.fleet.sidecars, func(other *Sidecar) bool { return other == s })
}
