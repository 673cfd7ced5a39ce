//go:build soak

// Package soak keeps two replicas busy through reloads and Vault restarts, and checks
// that they lose no grant and do not grow.
package soak

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

var soakDuration = flag.Duration("for", 20*time.Minute, "duration of the soak test")

const (
	userCount      = 100
	tokenTTL       = 15 * time.Second
	callInterval   = 50 * time.Millisecond
	sampleInterval = 2 * time.Second
	reloadInterval = 10 * time.Second
	restartCount   = 10
	vaultDowntime  = 5 * time.Second
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestSoak(t *testing.T) {
	vault := harness.NewRaftVault(t)
	f := harness.NewFleetOn(t, vault.Vault)
	f.Issuer.SetOptions(servers.IssuerOptions{TokenTTL: tokenTTL})
	f.Notes.SetOptions(servers.MCPOptions{Stateless: true})
	replicas := []*harness.Sidecar{f.Start(), f.Start()}
	for n := range userCount {
		replicas[n%len(replicas)].Connect(formatUserName(n))
	}

	ctx, stop := context.WithTimeout(t.Context(), *soakDuration)
	outcomes := make(chan map[string]int, 1)
	go func() { outcomes <- generateLoad(ctx, replicas) }()
	defer stop()

	histories := make([]history, len(replicas))
	samples, reloads, outages := time.Tick(sampleInterval), time.Tick(reloadInterval), time.Tick(*soakDuration/(restartCount+1)+time.Second)
	var reloaded, restarted int
	var vaultRestart <-chan time.Time
	for ctx.Err() == nil || vaultRestart != nil {
		select {
		case <-samples:
			for i, s := range replicas {
				histories[i] = append(histories[i], readGauges(t, s))
			}
		case <-reloads:
			// Each reload drops one upstream and adds another.
			f.Configure("")
			f.Upstreams += fmt.Sprintf("upstream spare%d %s/%[1]d\n", reloaded, f.Notes.Endpoint())
			replicas[reloaded%len(replicas)].Reload()
			reloaded++
		case <-outages:
			if vaultRestart == nil {
				vault.Stop()
				vaultRestart = time.After(vaultDowntime)
			}
		case <-vaultRestart:
			vault.Restart()
			vaultRestart = nil
			restarted++
		}
	}

	counts := <-outcomes
	t.Logf("%v: %d refreshes, %d reloads, %d Vault restarts, calls %v", *soakDuration, len(f.Issuer.TokenRequests("refresh_token")), reloaded, restarted, counts)
	checkOutcomes(t, counts)
	for i, h := range histories {
		h.checkNoGrowth(t, fmt.Sprint("replica ", i))
	}
	// A new replica has only the state in Vault.
	for _, s := range append(replicas, f.Start()) {
		for n := range userCount {
			harness.WaitUntil(t, "a last call", func() bool {
				outcome := callWhoami(s, formatUserName(n))
				if outcome != outcomeOK && !slices.Contains(transientOutcomes, outcome) {
					t.Errorf("%s's last call: %s", formatUserName(n), outcome)
				}
				return !slices.Contains(transientOutcomes, outcome)
			})
		}
	}
}

func formatUserName(n int) string { return fmt.Sprint("user-", n) }

const (
	outcomeOK               = "ok"
	outcomeConnectionClosed = "connection closed"
)

// transientOutcomes are the outcomes that an outage or a reload may cause.
var transientOutcomes = []string{"store_unavailable", "issuer_unavailable", outcomeConnectionClosed}

func callWhoami(s *harness.Sidecar, user string) (outcome string) {
	reply, err := s.TryDo(http.MethodPost, s.URL("/notes"), harness.FormatToolCall("whoami"), "X-End-User", user)
	switch {
	case err != nil:
		return outcomeConnectionClosed
	case strings.Contains(reply.Body, `"text":"`+user+`"`):
		return outcomeOK
	}
	return cmp.Or(reply.Reason(), fmt.Sprintf("%s got %d %s", user, reply.Status, reply.Body))
}

// generateLoad calls at a steady rate, regardless of response latency, and counts the outcomes.
func generateLoad(ctx context.Context, replicas []*harness.Sidecar) map[string]int {
	var calls sync.WaitGroup
	var mu sync.Mutex
	counts := map[string]int{}
	for tick := time.Tick(callInterval); ctx.Err() == nil; <-tick {
		calls.Go(func() {
			outcome := callWhoami(replicas[rand.N(len(replicas))], formatUserName(rand.N(userCount)))
			mu.Lock()
			defer mu.Unlock()
			counts[outcome]++
		})
	}
	calls.Wait()
	return counts
}

func checkOutcomes(t *testing.T, counts map[string]int) {
	var total int
	for _, outcome := range slices.Sorted(maps.Keys(counts)) {
		total += counts[outcome]
		if outcome != outcomeOK && !slices.Contains(transientOutcomes, outcome) {
			t.Errorf("%d calls ended with: %s", counts[outcome], outcome)
		}
	}
	if counts[outcomeOK] < total*9/10 {
		t.Errorf("only %d of %d calls succeeded", counts[outcomeOK], total)
	}
}
