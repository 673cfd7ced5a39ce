package vaultstore_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/memstore"
	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/vaultstore"
)

func TestMain(m *testing.M) { harness.Main(m) }

func newVaultStore(t *testing.T) (store *vaultstore.Store, prefix string) {
	vault, prefix := harness.SharedVault(t), "team/"+rand.Text()
	token := harness.WriteFile(t, "token", vault.CreateToken(t, harness.Mount, prefix))
	store = harness.Must(vaultstore.New(vaultstore.Config{Address: vault.Address, Prefix: prefix,
		Auth: vaultstore.Auth{Method: vaultstore.TokenFile, File: token}}))(t)
	t.Cleanup(store.Close)
	return store, prefix
}

// TestContract checks every implementation against the contract of grantbroker.Store.
func TestContract(t *testing.T) {
	for name, newStore := range map[string]func(*testing.T) grantbroker.Store{
		"memory": func(*testing.T) grantbroker.Store { return memstore.New() },
		"vault": func(t *testing.T) grantbroker.Store {
			store, _ := newVaultStore(t)
			return store
		},
	} {
		for testName, check := range contractTests {
			t.Run(name+"/"+testName, func(t *testing.T) { check(t, newStore(t)) })
		}
	}
}

func assertRow(t *testing.T, s grantbroker.Store, key string, expected []byte, expectedVersion int) {
	t.Helper()
	actual, version, err := s.Get(t.Context(), key)
	if err != nil || !bytes.Equal(actual, expected) || (actual == nil) != (expected == nil) || version != expectedVersion {
		t.Fatalf("Get(%s) = %.40q at %d, %v; expected %.40q at %d", key, actual, version, err, expected, expectedVersion)
	}
}

func putRow(t *testing.T, s grantbroker.Store, key, value string, version int) int {
	t.Helper()
	return harness.Must(s.Put(t.Context(), key, []byte(value), version))(t)
}

var contractTests = map[string]func(*testing.T, grantbroker.Store){
	"a missing row is nil": func(t *testing.T, s grantbroker.Store) { assertRow(t, s, "a/b", nil, 0) },

	"arbitrary bytes round-trip": func(t *testing.T, s grantbroker.Store) {
		value := make([]byte, 100<<10)
		_, _ = rand.Read(value)
		version := harness.Must(s.Put(t.Context(), "a/b", value, 0))(t)
		expected := bytes.Clone(value)
		clear(value)
		assertRow(t, s, "a/b", expected, version)
	},

	"a write needs the current version": func(t *testing.T, s grantbroker.Store) {
		first := putRow(t, s, "row", "1", 0)
		second := putRow(t, s, "row", "2", first)
		for _, wrongVersion := range []int{0, first, second + 1} {
			if _, err := s.Put(t.Context(), "row", []byte("x"), wrongVersion); !errors.Is(err, grantbroker.ErrConflict) {
				t.Errorf("Put at %d of a row at %d = %v", wrongVersion, second, err)
			}
		}
		assertRow(t, s, "row", []byte("2"), second)
		if second <= first {
			t.Errorf("the version went from %d to %d", first, second)
		}
		if _, err := s.Put(t.Context(), "missing", []byte("x"), 1); !errors.Is(err, grantbroker.ErrConflict) {
			t.Errorf("Put at 1 of a missing row = %v", err)
		}
	},

	"one concurrent write succeeds": func(t *testing.T, s grantbroker.Store) {
		for version := range 2 {
			var successCount atomic.Int32
			var writers sync.WaitGroup
			for range 16 {
				writers.Go(func() {
					if _, err := s.Put(t.Context(), "row", []byte("x"), version); err == nil {
						successCount.Add(1)
					} else if !errors.Is(err, grantbroker.ErrConflict) {
						t.Error(err)
					}
				})
			}
			writers.Wait()
			if successCount.Load() != 1 {
				t.Errorf("%d writes succeeded at version %d", successCount.Load(), version)
			}
		}
	},

	"a listing is one level deep and sorted": func(t *testing.T, s grantbroker.Store) {
		for _, key := range []string{"a/z", "a/m/1", "a/m/2", "a/b", "ab/c"} {
			putRow(t, s, key, "x", 0)
		}
		for prefix, expected := range map[string][]string{"a": {"b", "m/", "z"}, "a/m": {"1", "2"}, "none": nil} {
			if actual := harness.Must(s.List(t.Context(), prefix))(t); !slices.Equal(actual, expected) {
				t.Errorf("List(%s) = %q, expected %q", prefix, actual, expected)
			}
		}
	},

	"a delete removes the row and its prefix": func(t *testing.T, s grantbroker.Store) {
		putRow(t, s, "a/b/c", "x", 0)
		for range 2 {
			if err := s.Delete(t.Context(), "a/b/c"); err != nil {
				t.Fatal(err)
			}
		}
		assertRow(t, s, "a/b/c", nil, 0)
		if remaining := harness.Must(s.List(t.Context(), "a"))(t); len(remaining) > 0 {
			t.Errorf("List(a) = %q", remaining)
		}
		putRow(t, s, "a/b/c", "again", 0)
	},
}

func TestSoftDeletedRowCanBeWrittenAgain(t *testing.T) {
	s, prefix := newVaultStore(t)
	version := putRow(t, s, "row", "x", 0)
	if err := harness.SharedVault(t).Root.KVv2(harness.Mount).Delete(t.Context(), prefix+"/row"); err != nil {
		t.Fatal(err)
	}
	assertRow(t, s, "row", nil, version)
	putRow(t, s, "row", "y", version)
}

func TestForeignSecretIsAnError(t *testing.T) {
	s, prefix := newVaultStore(t)
	harness.Must(harness.SharedVault(t).Root.KVv2(harness.Mount).Put(t.Context(), prefix+"/key", map[string]any{"password": "x"}))(t)
	if _, _, err := s.Get(t.Context(), "key"); err == nil {
		t.Error("the secret was read as a missing row, and so would be overwritten")
	}
}
