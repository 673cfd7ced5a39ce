package vaultstore

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/hashicorp/vault/api"
	"go.uber.org/zap"

	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
)

// mountCheckInterval is how often a store that is in use reads the settings of its mount.
const mountCheckInterval = time.Minute

var errDeletesRows = errors.New("would lose grants")

// mountSettings are those of a mount that passed its check.
type mountSettings struct {
	keepsHistory bool // the mount overrides a row's limit of one version
}

// A mountChecker repeats checkMount with one token.
type mountChecker struct {
	client    *api.Client
	cfg       Config
	getLogger func() *zap.Logger

	task     background.Task[*mountSettings]
	settings atomic.Pointer[mountSettings] // nil while the mount must not be used
}

// getSettings waits for a check only if the mount has not passed one.
func (m *mountChecker) getSettings(ctx context.Context) (*mountSettings, error) {
	if settings := m.settings.Load(); settings != nil {
		m.task.Start(nil, m.runCheck)
		return settings, nil
	}
	settings, err := m.task.Do(ctx, nil, errcode.StepStore, m.runCheck)
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("checking the mount %q: %w", m.cfg.getMount(), ctx.Err())
	}
	return settings, err
}

// startCheck checks the mount in the background, however recent the last check is.
func (m *mountChecker) startCheck() {
	m.task.Invalidate()
	m.task.Start(nil, m.runCheck)
}

// runCheck keeps the last settings if they cannot be read.
func (m *mountChecker) runCheck(ctx context.Context) (*mountSettings, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, m.cfg.GetTimeout())
	defer cancel()
	keepsHistory, err := checkMount(ctx, m.client, m.cfg.getMount())
	if err == nil {
		settings := &mountSettings{keepsHistory}
		m.settings.Store(settings)
		return settings, mountCheckInterval, nil
	}
	previous := m.settings.Load()
	if errors.Is(err, errDeletesRows) {
		m.settings.Store(nil)
		m.getLogger().Error("the mount cannot be used", zap.String("step", errcode.StepStore), zap.Error(err))
	} else if previous != nil {
		m.getLogger().Warn("checking the mount failed", zap.String("step", errcode.StepStore), zap.Error(err))
		return previous, mountCheckInterval, nil
	}
	return nil, getErrorTTL(err), err
}

// checkMount rejects a mount on which grants would be misread or lost, and reports
// whether it keeps old versions regardless of a row's max_versions.
func checkMount(ctx context.Context, client *api.Client, mount string) (keepsHistory bool, err error) {
	type mountConfig struct {
		MaxVersions int    `json:"max_versions"`
		DeleteAfter string `json:"delete_version_after"`
	}
	config, err := readData[mountConfig](ctx, client, mount+"/config", nil)
	if _, missing := matchVaultError(err, http.StatusNotFound); missing || err == nil && (config == nil || config.DeleteAfter == "") {
		return false, fmt.Errorf("Vault has no KV v2 mount named %q: create it with `vault secrets enable -path=%[1]s kv-v2`, or set `mount`", mount) //nolint:staticcheck // Vault is a proper noun.
	}
	if _, denied := matchVaultError(err, http.StatusForbidden); denied {
		return false, fmt.Errorf("the policy must allow reading %s/config: %w", mount, err)
	}
	if err != nil {
		return false, err
	}
	if deleteAfter, _ := time.ParseDuration(config.DeleteAfter); deleteAfter > 0 {
		return false, fmt.Errorf("the mount %q deletes rows after %s, which %w: set its delete_version_after to 0, or use another `mount`", mount, deleteAfter, errDeletesRows)
	}
	return config.MaxVersions > 1, nil
}
