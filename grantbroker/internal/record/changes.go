package record

import (
	"slices"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/internal/signing"
)

const (
	// changeRingSize bounds each list in [Changes].
	changeRingSize = 256
	// abandonedChangeTTL exceeds the lifetime of a cache entry by enough for any clock skew.
	abandonedChangeTTL = time.Hour
	// shortDigestLength is in hex digits. A collision only causes further reads.
	shortDigestLength = 16
)

// AnyNewUser stands for the users of an import, which changes no connected grant.
const AnyNewUser = "*"

// ComputeShortDigest returns the name of user in [Changes].
func ComputeShortDigest(user string) string { return ShortenDigest(signing.Digest(user)) }

// ShortenDigest returns the form of digest in [Changes].
func ShortenDigest(digest string) string { return digest[:min(len(digest), shortDigestLength)] }

// Changes is the row of the change feed: the fleet's latest consents, disconnects and imports.
type Changes struct {
	storage.Header
	// Pending changes are announced before their write, and removed once that has ended.
	Pending []PendingChange `json:"pending,omitempty"`
	// Completed is a ring buffer, oldest first. Sequence counts all that it has ever held.
	Completed []CompletedChange `json:"completed,omitempty"`
	Sequence  int               `json:"sequence"`
}

// A PendingChange is a write that may land within DurationMillis of its announcement.
type PendingChange struct {
	ID             string    `json:"id"`
	UserDigest     string    `json:"user"`
	DurationMillis int64     `json:"duration_ms"`
	AnnouncedAt    time.Time `json:"at"`
}

// A CompletedChange is a write that has landed. For AnyNewUser it has no audience and no version.
type CompletedChange struct {
	UserDigest     string `json:"user"`
	AudienceDigest string `json:"audience,omitempty"`
	Version        int    `json:"version,omitempty"` // of the grant's row
}

// AddPending adds change once, and drops the changes whose writers never ended them.
func (c *Changes) AddPending(change PendingChange) {
	c.Pending = slices.DeleteFunc(c.Pending, func(other PendingChange) bool {
		return other.ID == change.ID || change.AnnouncedAt.Sub(other.AnnouncedAt) > abandonedChangeTTL
	})
	c.Pending = append(c.Pending, change)
	if len(c.Pending) > changeRingSize {
		c.Pending = c.Pending[1:]
		c.Sequence += changeRingSize + 1 // every reader falls behind the ring, and so misses nothing
	}
}

// Complete replaces the pending change id, if there is one, with completed.
func (c *Changes) Complete(id string, completed CompletedChange) {
	c.Pending = slices.DeleteFunc(c.Pending, func(other PendingChange) bool { return other.ID == id })
	c.Completed = append(c.Completed[max(len(c.Completed)+1-changeRingSize, 0):], completed)
	c.Sequence++
}
