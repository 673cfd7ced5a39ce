// Package memstore is a [grantbroker.Store] in memory, for evaluation and for tests.
// Its rows are lost when the process ends.
package memstore

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

// A Store holds rows in a map.
type Store struct {
	mu   sync.Mutex // guards rows
	rows map[string]row
}

var _ grantbroker.Store = (*Store)(nil)

type row struct {
	value   []byte
	version int
}

// New returns an empty store.
func New() *Store { return &Store{rows: map[string]row{}} }

// Get implements [grantbroker.Store].
func (s *Store) Get(_ context.Context, key string) ([]byte, int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return bytes.Clone(s.rows[key].value), s.rows[key].version, nil
}

// Put implements [grantbroker.Store].
func (s *Store) Put(_ context.Context, key string, value []byte, version int) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.rows[key].version != version {
		return 0, grantbroker.ErrConflict
	}
	s.rows[key] = row{bytes.Clone(value), version + 1}
	return version + 1, nil
}

// List implements [grantbroker.Store].
func (s *Store) List(_ context.Context, prefix string) ([]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var names []string
	for key := range s.rows {
		if rest, ok := strings.CutPrefix(key, prefix+"/"); ok {
			names = append(names, strings.SplitAfterN(rest, "/", 2)[0])
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// Delete implements [grantbroker.Store].
func (s *Store) Delete(_ context.Context, key string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.rows, key)
	return nil
}
