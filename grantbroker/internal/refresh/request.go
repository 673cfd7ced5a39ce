package refresh

import (
	"context"
	"sync"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/oauthclient"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/throttle"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
)

var slowRequestCheck = background.RetryPolicy{InitialDelay: throttle.SlowRequestThreshold, MaxDelay: throttle.SlowRequestThreshold}

// sendRequest makes one attempt under the lease, and renews the lease until it ends. Callers
// time out, but the request is abandoned only once it has stalled for record.TokenRequestTimeout:
// the issuer may already have spent the refresh token.
func (o *operation) sendRequest(ctx context.Context) (attempt oauthclient.Attempt, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	grant, trigger, sentAt := new(*o.leased), o.trigger, time.Now()
	slot, permit := o.issuerSlot, o.permit
	var watchers sync.WaitGroup
	watchers.Go(func() { o.renewLeaseUntilDone(ctx) })
	watchers.Go(func() {
		hasTimedOut := background.Retry(ctx, slowRequestCheck, func() bool {
			if time.Since(sentAt) < throttle.SlowRequestThreshold {
				return false
			}
			permit.ReleaseUnlessRejecting()
			slot.ReleaseIfStalled(sentAt)
			return slot.HasTimedOut(sentAt, record.TokenRequestTimeout)
		})
		if hasTimedOut {
			cancel(context.DeadlineExceeded)
		}
	})
	attempt, err = o.Source.Token(ctx, grant, trigger)
	cancel(nil)
	watchers.Wait()
	return attempt, err
}

// renewLeaseUntilDone owns the operation's rows until ctx ends.
func (o *operation) renewLeaseUntilDone(ctx context.Context) {
	ctx = storage.WithPriority(ctx, storage.PrioritySave)
	for isHeld := true; isHeld; {
		isDue := background.Sleep(ctx, record.LeaseRenewInterval-time.Since(o.leasedAt))
		if !isDue {
			return
		}
		background.Retry(ctx, saveRetry, func() bool {
			var err error
			isHeld, err = o.renewLease(ctx)
			return err == nil
		})
	}
}

// renewLease writes a new lease id, over any claim. isHeld is false once the row has another
// holder, a disconnect or a new consent.
func (o *operation) renewLease(ctx context.Context) (isHeld bool, err error) {
	current := o.leased
	if o.row != o.leased { // the last write failed
		stored, _, err := o.Grants.Read(ctx, o.GrantID)
		if err != nil {
			return true, err
		}
		if stored.Version >= o.leased.Version { // otherwise the read is stale, but a write cannot be
			current = stored
		}
	}
	if current.Lease.Holder != o.ReplicaID {
		return false, nil
	}
	renewed, sentAt := new(*current), time.Now()
	renewed.Lease, o.row = o.newLease(), nil
	if err := o.Rows.Put(ctx, o.GrantID.Key(), renewed); err != nil {
		return true, err
	}
	o.row, o.leased, o.leasedAt = renewed, renewed, sentAt
	o.Grants.Observe(o.GrantID, renewed, sentAt)
	return true, nil
}

func (o *operation) newLease() record.Lease {
	lease := record.NewLease(o.ReplicaID, o.Rows.GetTimeout())
	if o.Rows.IsRateLimited() {
		lease.TakeoverDelayMillis += blockedHolderDelay.Milliseconds()
	}
	return lease
}
