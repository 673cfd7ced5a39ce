package feed

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
)

const (
	// EntryTTL is the longest that a cached grant is used on the feed's word, since an edit by
	// hand is not announced.
	EntryTTL = 10 * time.Minute
	// changingEntryTTL is the lifetime of a cached grant that is being changed.
	changingEntryTTL = time.Second
)

// A CachedGrant describes a cache entry.
type CachedGrant struct {
	UserDigest, Audience string
	Version              int
	ReadAt               time.Time
	IsConnected          bool
}

// Validity is what the feed says about a cached grant.
type Validity struct {
	// ConfirmedAt is the last time at which no announced change had replaced it. It is zero if
	// the grant must be read again before it is used.
	ConfirmedAt time.Time
	// IsSuperseded means that the store is known to have a newer consent or a disconnect.
	IsSuperseded bool
}

// A view is what a replica has read from the feed. Its times are on that replica's clock. It does no I/O.
type view struct {
	header   storage.Header // of the newest row seen
	sequence int
	syncedAt time.Time // when the last successful read began
	// behindSince is when the store began to return an older row than that.
	behindSince time.Time
	// resetAt is when the replica last found that it had missed changes.
	resetAt time.Time
	users   map[string]userChanges // by digest
	pending []pendingChange
}

type userChanges struct {
	seenAt   time.Time      // of the last one
	versions map[string]int // by audience digest
}

type pendingChange struct {
	id, userDigest string
	endsAt         time.Time
}

// apply takes a row whose read began at readAt. An older row is an error, until the store has
// returned such rows for storage.MaxLag.
func (v *view) apply(row *record.Changes, readAt, now time.Time) error {
	isBehind := row.Version < v.header.Version || row.Version == v.header.Version && row.WriteID != v.header.WriteID
	if isBehind {
		v.behindSince = cmp.Or(v.behindSince, now)
		if now.Sub(v.behindSince) < storage.MaxLag {
			return errStaleFeed
		}
	}
	newCount := row.Sequence - v.sequence
	hasMissedChanges := isBehind || newCount < 0 || newCount > len(row.Completed)
	if hasMissedChanges {
		v.resetAt = now
	}
	// After a restore, the sequence numbers that this replica has seen may be in use again.
	if hasMissedChanges || !v.behindSince.IsZero() {
		newCount = len(row.Completed)
	}
	for _, change := range row.Completed[len(row.Completed)-newCount:] {
		v.addCompleted(change, now)
	}
	maps.DeleteFunc(v.users, func(_ string, changes userChanges) bool { return now.Sub(changes.seenAt) > EntryTTL+storage.MaxLag })
	v.replacePending(row.Pending, now)
	v.header, v.sequence, v.syncedAt, v.behindSince = row.Header, row.Sequence, readAt, time.Time{}
	return nil
}

func (v *view) addCompleted(change record.CompletedChange, now time.Time) {
	versions := v.users[change.UserDigest].versions
	if versions == nil {
		versions = map[string]int{}
	}
	// A row that was deleted by hand restarts at a lower version. It is then distrusted for storage.MaxLag.
	versions[change.AudienceDigest] = max(versions[change.AudienceDigest], change.Version)
	v.users[change.UserDigest] = userChanges{now, versions}
}

func (v *view) replacePending(announced []record.PendingChange, now time.Time) {
	var pending []pendingChange
	for _, change := range announced {
		index := slices.IndexFunc(v.pending, func(known pendingChange) bool { return known.id == change.ID })
		if index >= 0 {
			pending = append(pending, v.pending[index])
		} else {
			pending = append(pending, pendingChange{change.ID, change.UserDigest, now.Add(time.Duration(change.DurationMillis) * time.Millisecond)})
		}
	}
	v.pending = pending
}

// getPendingEnd returns when the last pending change to userDigest must have landed, or zero.
func (v *view) getPendingEnd(userDigest string, isConnected bool) (endsAt time.Time) {
	for _, change := range v.pending {
		if (change.userDigest == userDigest || change.userDigest == record.AnyNewUser && !isConnected) && change.endsAt.After(endsAt) {
			endsAt = change.endsAt
		}
	}
	return endsAt
}

func (v *view) check(cached CachedGrant, now time.Time) Validity {
	changes := v.users[cached.UserDigest]
	isSuperseded := cached.Version < changes.versions[record.ShortenDigest(cached.Audience)] && cached.ReadAt.Before(changes.seenAt.Add(storage.MaxLag))
	switch {
	case cached.ReadAt.Before(v.resetAt),
		cached.ReadAt.Before(changes.seenAt), // whatever its version, which a restore can lower
		!cached.IsConnected && cached.ReadAt.Before(v.users[record.AnyNewUser].seenAt):
		return Validity{IsSuperseded: isSuperseded}
	case isSuperseded, cached.ReadAt.Before(v.getPendingEnd(cached.UserDigest, cached.IsConnected)):
		if now.Sub(cached.ReadAt) >= changingEntryTTL {
			return Validity{IsSuperseded: isSuperseded}
		}
		return Validity{ConfirmedAt: cached.ReadAt, IsSuperseded: isSuperseded}
	}
	return Validity{ConfirmedAt: getLatest(cached.ReadAt, v.syncedAt)}
}

// getMinReadTime is for a view that was read after startedAt.
func (v *view) getMinReadTime(userDigest string, startedAt time.Time) time.Time {
	pendingEnd := v.getPendingEnd(userDigest, false)
	if pendingEnd.After(startedAt) {
		return startedAt
	}
	return getLatest(time.Unix(0, 0), v.resetAt, pendingEnd, v.users[userDigest].seenAt, v.users[record.AnyNewUser].seenAt)
}

func getLatest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
