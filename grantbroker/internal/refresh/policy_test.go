package refresh

import (
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/cache"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/record"
	"github.com/mcpsidecar/mcp-sidecar/grantbroker/internal/storage"
)

func TestTimingInvariants(t *testing.T) {
	pollInterval, lease := record.LeasePollPolicy.MaxDelay, record.NewLease("holder", storage.DefaultTimeout)
	writeTimeout := 2 * storage.DefaultTimeout
	for name, c := range map[string]struct{ shorter, longer time.Duration }{
		"a renewal that takes 2.5 s precedes any claim":            {record.LeaseRenewInterval + storage.DefaultTimeout/2, lease.GetDuration()},
		"a holder whose write hangs can still save during a claim": {writeTimeout + storage.WriteRetryInterval + time.Second, lease.GetTakeoverDelay()},
		"a holder retries more often than others poll":             {storage.WriteRetryInterval, pollInterval},
		"a caller outwaits a takeover":                             {lease.GetDuration() + lease.GetTakeoverDelay() + 2*pollInterval, CallTimeout},
		"an operation outlasts its callers":                        {CallTimeout, record.LeaseAcquireTimeout},
		"a shutdown outwaits the save of its last retry":           {drainRetryCutoff + writeTimeout, DrainTimeout},
		"an entry is reloaded before a caller must wait":           {cache.SoftTTL + storage.DefaultTimeout, cache.HardTTL},
	} {
		if c.shorter >= c.longer {
			t.Errorf("%s: %s must be less than %s", name, c.shorter, c.longer)
		}
	}
}
