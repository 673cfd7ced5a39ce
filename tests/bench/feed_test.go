//go:build bench

package bench

import (
	"flag"
	"fmt"
	"net/http"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

var feedDuration = flag.Duration("feed-duration", 11*time.Minute, "of Feed/warm_users; over 10 minutes, it includes the expiry of every cached grant")

// BenchmarkFeed measures how fast a change reaches another replica, and how many Vault requests a replica sends.
func BenchmarkFeed(b *testing.B) {
	b.Run("disconnect", func(b *testing.B) {
		const userCount = 10
		env := newTestEnvironment(b, upstreamConfig{handler: newJSONHandler(smallBodyBytes)})
		env.Issuer.Intercept("/revoke", servers.ReplyWith(http.StatusOK, ""))
		env.importUsers(2 * userCount)
		writer, reader := env.startSidecar(), env.startSidecar()
		workload{reader.address, renderSmallCalls(2 * userCount), smallBodyBytes}.sendAll(b)
		measureDelay := func(user string, disconnect func()) time.Duration {
			disconnect()
			return measureDuration(func() {
				harness.WaitUntil(b, "the other replica asks for consent", func() bool {
					return reader.sidecar.Post(user, formatToolCall(smallBodyBytes)).Reason() == "consent_required"
				})
			})
		}
		var disconnectDelay, revokeDelay time.Duration
		for index := range userCount {
			disconnected, revoked := formatUserName(index), formatUserName(userCount+index)
			disconnectDelay = max(disconnectDelay, measureDelay(disconnected, func() { writer.sidecar.Disconnect(disconnected) }))
			revokeDelay = max(revokeDelay, measureDelay(revoked, func() { env.runCommand("grants", "revoke", "--user", revoked) }))
		}
		reportResult(b, "disconnect", "reaches another replica in at most %v", disconnectDelay.Round(10*time.Millisecond))
		reportResult(b, "grants revoke", "reaches a replica in at most %v", revokeDelay.Round(10*time.Millisecond))
	})
	b.Run("unconnected_users", func(b *testing.B) {
		env := newTestEnvironment(b, upstreamConfig{handler: newJSONHandler(smallBodyBytes)})
		f := env.startSidecar()
		sendCalls := func(count int) {
			var calls errgroup.Group
			for index := range count {
				calls.Go(func() error {
					reply, err := f.sidecar.TryDo(http.MethodPost, f.sidecar.URL("/notes"), formatToolCall(smallBodyBytes), "X-End-User", formatUserName(index%20))
					if err == nil && reply.Reason() != "consent_required" {
						return fmt.Errorf("the reason is %q, expected consent_required", reply.Reason())
					}
					return err
				})
			}
			requireNoError(b, calls.Wait())
		}
		sendCalls(20)
		rate := measureVaultRate(f, func() {
			for range 50 {
				sendCalls(200)
			}
		})
		reportResult(b, "not connected", "%.1f Vault requests a second, for 50 bursts of 200 calls by 20 users", rate)
	})
	b.Run("warm_users", func(b *testing.B) {
		env := newTestEnvironment(b, upstreamConfig{handler: newJSONHandler(smallBodyBytes)})
		env.importUsers(1000)
		f := env.startSidecar()
		load := workload{f.address, renderSmallCalls(1000), smallBodyBytes}
		load.sendAll(b)
		rate := measureVaultRate(f, func() {
			for end := time.Now().Add(*feedDuration); time.Now().Before(end); time.Sleep(10 * time.Second) {
				load.sendAll(b)
			}
		})
		reportResult(b, "1,000 users", "%.2f Vault requests a second over %v", rate, *feedDuration)
		time.Sleep(65 * time.Second)
		reportResult(b, "idle", "%.2f Vault requests a second", measureVaultRate(f, func() { time.Sleep(20 * time.Second) }))
	})
}

// measureVaultRate returns f's Vault requests a second during work.
func measureVaultRate(f *forwarder, work func()) float64 {
	previousCount := f.countVaultRequests()
	elapsed := measureDuration(work)
	return (f.countVaultRequests() - previousCount) / elapsed.Seconds()
}
