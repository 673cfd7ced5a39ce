// Package vaultstore is a [grantbroker.Store] on Vault's KV v2 engine. It logs in
// at first use, renews its token, and logs in again when the token cannot be renewed or is rejected.
package vaultstore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/hashicorp/vault/api"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/validation"
)

// A Store keeps each row as one secret, with the row in base64 in the field "row".
type Store struct {
	session         atomic.Pointer[session]
	logger          atomic.Pointer[zap.Logger]
	requestDuration *prometheus.HistogramVec
}

var _ grantbroker.Store = (*Store)(nil)

// New returns a store. It makes no call until it is used.
func New(cfg Config) (*Store, error) {
	s := &Store{requestDuration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Namespace: "mcp_sidecar", Name: "vault_request_duration_seconds", Help: "Time taken by operations on Vault.",
		Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2},
	}, []string{"operation", "outcome"})}
	for _, operation := range []string{"get", "put", "list", "delete"} {
		s.requestDuration.WithLabelValues(operation, "success")
		s.requestDuration.WithLabelValues(operation, "error")
	}
	s.requestDuration.WithLabelValues("put", "conflict")
	s.SetLogger(zap.NewNop())
	if err := s.Reconfigure(cfg); err != nil {
		return nil, err
	}
	return s, nil
}

// Reconfigure changes the connection and login settings while the store is in use.
// An equal Config keeps the login.
func (s *Store) Reconfigure(cfg Config) error {
	if old := s.session.Load(); old != nil && old.cfg == cfg {
		return nil
	}
	problems := validation.NewCollector()
	cfg.Validate(problems.ForBlock("vault"))
	if err := problems.Err(); err != nil {
		return err
	}
	client, err := newClient(cfg, s.logReloadError)
	if err != nil {
		return fmt.Errorf("vault: %w", err)
	}
	old := s.session.Swap(&session{cfg: cfg, baseClient: client, getLogger: s.logger.Load})
	if old != nil {
		old.close()
	}
	return nil
}

// SetLogger replaces the store's logger.
func (s *Store) SetLogger(logger *zap.Logger) { s.logger.Store(logger) }

func (s *Store) logReloadError(err error) {
	s.logger.Load().Warn("reloading a certificate failed; its last valid value stays in use", zap.String("step", "store"), zap.Error(err))
}

// Collectors returns the store's metrics.
func (s *Store) Collectors() []prometheus.Collector { return []prometheus.Collector{s.requestDuration} }

// Close stops renewing the login.
func (s *Store) Close() { s.session.Load().close() }

type secretData struct {
	Row []byte `json:"row"`
}

type kvSecret struct {
	Data     *secretData `json:"data"` // nil after a soft delete, which keeps the version
	Metadata struct {
		Version int `json:"version"`
	} `json:"metadata"`
}

// Get implements [grantbroker.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, int, error) {
	var found *kvSecret
	err := s.runOperation(ctx, "get", func(cfg Config, client *api.Client, _ *mountSettings) (err error) {
		found, err = readData[kvSecret](ctx, client, cfg.buildPath("data", key), nil)
		return err
	})
	switch {
	case err != nil, found == nil:
		return nil, 0, err
	case found.Data == nil:
		return nil, found.Metadata.Version, nil
	case found.Data.Row == nil:
		return nil, 0, fmt.Errorf("the secret at %s is not an MCP Sidecar row; use a `prefix` that holds nothing else", key)
	default:
		return found.Data.Row, found.Metadata.Version, nil
	}
}

// Put implements [grantbroker.Store].
func (s *Store) Put(ctx context.Context, key string, value []byte, version int) (int, error) {
	err := s.runOperation(ctx, "put", func(cfg Config, client *api.Client, mount *mountSettings) error {
		vault := client.Logical()
		if version == 0 {
			// Vault keeps ten versions unless told otherwise.
			if _, err := vault.WriteWithContext(ctx, cfg.buildPath("metadata", key), map[string]any{"max_versions": 1}); err != nil {
				return err
			}
		}
		written, err := vault.WriteWithContext(ctx, cfg.buildPath("data", key),
			map[string]any{"data": secretData{value}, "options": map[string]int{"cas": version}})
		if r, ok := matchVaultError(sanitizeVaultError(err), http.StatusBadRequest); ok && r.containsMessage("check-and-set parameter did not match") {
			return grantbroker.ErrConflict
		}
		if err == nil && (written == nil || written.Data["version"] == nil) {
			return fmt.Errorf("the reply to writing %s has no version, so it is not Vault's", cfg.buildPath("data", key))
		}
		if err == nil && mount.keepsHistory && version > 0 {
			s.destroyOldVersions(ctx, vault, cfg.buildPath("destroy", key), version)
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return version + 1, nil
}

// destroyOldVersions destroys lastVersion and the versions just before it, which a writer that
// crashed before this step may have left.
func (s *Store) destroyOldVersions(ctx context.Context, vault *api.Logical, path string, lastVersion int) {
	const versionCount = 10
	var versions []int
	for v := max(1, lastVersion-versionCount+1); v <= lastVersion; v++ {
		versions = append(versions, v)
	}
	if _, err := vault.WriteWithContext(ctx, path, map[string]any{"versions": versions}); err != nil {
		s.logger.Load().Error("replaced tokens stay readable until the row's next write; set the mount's max_versions to 1",
			zap.String("step", "store"), zap.Error(sanitizeVaultError(err)))
	}
}

// List implements [grantbroker.Store].
func (s *Store) List(ctx context.Context, prefix string) (names []string, err error) {
	type listing struct {
		Keys []string `json:"keys"`
	}
	err = s.runOperation(ctx, "list", func(cfg Config, client *api.Client, _ *mountSettings) error {
		found, err := readData[listing](ctx, client, cfg.buildPath("metadata", prefix), url.Values{"list": {"true"}})
		if found != nil {
			names = found.Keys
		}
		return err
	})
	return names, err
}

// Delete implements [grantbroker.Store].
func (s *Store) Delete(ctx context.Context, key string) error {
	return s.runOperation(ctx, "delete", func(cfg Config, client *api.Client, _ *mountSettings) error {
		_, err := client.Logical().DeleteWithContext(ctx, cfg.buildPath("metadata", key))
		return err
	})
}

func (s *Store) runOperation(ctx context.Context, operation string, request func(Config, *api.Client, *mountSettings) error) error {
	session := s.session.Load()
	startedAt := time.Now()
	err := session.runWithLogin(ctx, func(client *api.Client, mount *mountSettings) error { return request(session.cfg, client, mount) })
	outcome := "success"
	if errors.Is(err, grantbroker.ErrConflict) {
		outcome = "conflict"
	} else if err != nil {
		outcome = "error"
	}
	s.requestDuration.WithLabelValues(operation, outcome).Observe(time.Since(startedAt).Seconds())
	return err
}

// readData returns a reply's data, or nil for a 404 that has no error message. One that
// has is a missing mount, which the library's Read does not distinguish.
func readData[T any](ctx context.Context, client *api.Client, path string, query url.Values) (*T, error) {
	resp, err := client.Logical().ReadRawWithDataWithContext(ctx, path, query)
	if resp != nil {
		defer resp.Body.Close()
	}
	err = sanitizeVaultError(err)
	if r, missing := matchVaultError(err, http.StatusNotFound); err != nil && (!missing || len(r.messages) > 0) {
		return nil, err
	}
	// A gateway in front of Vault has 404s of its own, which must not be treated as "no grant".
	var reply struct {
		Data   *T
		Errors []string
	}
	body, err := io.ReadAll(resp.Body)
	if err == nil {
		err = json.Unmarshal(body, &reply)
	}
	if err != nil || reply.Data == nil && reply.Errors == nil {
		return nil, fmt.Errorf("the reply to reading %s is truncated or is not Vault's", path)
	}
	return reply.Data, nil
}
