package discovery

import (
	"context"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
)

// StoreProtocolVersion records the server's MCP version in the row. It writes nothing if there is no row.
func (r *Resolver) StoreProtocolVersion(ctx context.Context, version string) error {
	startedAt := time.Now()
	row, err := r.deps.Rows.Update(ctx, r.rowKey, func(stored *record.Discovery) error {
		if !stored.Exists() || stored.ProtocolVersion == version {
			return storage.ErrUnchanged
		}
		stored.ProtocolVersion = version
		return nil
	})
	if err != nil || !row.Exists() {
		return err
	}
	result, err := r.validateRow(row)
	if err == nil {
		r.storeSnapshot(result, startedAt)
	}
	return err
}
