//go:build chaos

package grantbroker_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A mutation removes one rule from the broker. The simulation must then report a violation that matches
// violationPattern or, if that is empty, the scenario named test must fail.
type mutation struct{ name, file, old, new, violationPattern, test string }

const (
	lostOrReused = "token was reused|grant was lost"
	endedConsent = "consent that had ended"
)

var mutations = []mutation{
	{name: "no lease", file: "refresh/policy.go", old: `case grant.Lease.ID == "":`, new: `case true:`, violationPattern: "token was reused"},
	{name: "no saving retry", file: "refresh/save.go", old: `mayRetry := stopCtx`, new: `mayRetry := !s.lastAttempt.HasTokens() && stopCtx`, violationPattern: lostOrReused},
	{name: "no delay after a claim", file: "refresh/policy.go", old: `now.Sub(observer.ClaimedAt) >= grant.Lease.GetTakeoverDelay()`, new: `true`, violationPattern: lostOrReused},
	{name: "no wait for saves at exit", file: "../../internal/background/group.go", old: `g.goroutines.Wait()`, violationPattern: lostOrReused},
	{name: "a save over a tombstone", file: "record/lease.go", old: `case !current.IsConnected() || `, new: `case `, violationPattern: "undone"},
	{name: "a save over a new consent", file: "record/lease.go", old: ` || current.ConsentID != leased.ConsentID`, violationPattern: "undone"},
	{name: "no reloading", file: "cache/cache.go", old: `if age < SoftTTL {`, new: `if true {`, violationPattern: endedConsent},
	{name: "no call timeout", file: "refresh/policy.go", old: `= 24 * time.Second`, new: `= time.Hour`, violationPattern: "call waited"},

	{name: "a refresh abandoned after 10 s", file: "record/lease.go", old: `= 2 * time.Minute`, new: `= 10 * time.Second`, violationPattern: lostOrReused},
	{name: "no lease renewal", file: "refresh/request.go", old: `watchers.Go(func() { o.renewLeaseUntilDone(ctx) })`, violationPattern: lostOrReused},
	{name: "a short timeout in a queue", file: "throttle/issuer_limiter.go", old: `timeout *= queueTimeoutFactor`, new: `_ = queueTimeoutFactor`, test: "TestIssuerWithOneWorkerLosesNoGrant"},
	{name: "a takeover with a usable token", file: "refresh/policy.go", old: `goal.Trigger == record.TriggerExpiry && grant.IsUsable(now)`, new: `false`, test: "TestLeaseIsNotTakenOverWhileTheTokenIsUsable"},
	{name: "no recovery", file: "record/grant_status.go", old: `s.RecoveryCount < len(recoveryDelays)`, new: `false`, violationPattern: lostOrReused},
	{name: "a recovery during a consent", file: "refresh/lease.go", old: `if hasOpenFlow {`, new: `if hasOpenFlow && false {`, test: "TestInvalidGrantIsNotRetriedDuringAConsent"},
	{name: "one pool for failing and healthy grants", file: "record/grant_status.go", old: `return s.FailureCount > 0 || s.State == StateInvalid`, new: `return false`, test: "TestFaultyAccountsDoNotFailHealthyCalls"},
	{name: "a hanging request keeps its slot", file: "throttle/issuer_limiter.go", old: `maxStalledRequests = 64`, new: `maxStalledRequests = 0`, violationPattern: "another account"},
	{name: "no token bucket", file: "refresh/policy.go", old: `grant.IsBucketEmpty(now)`, new: `false`, test: "TestFlakyServerCausesFewRefreshes"},
	{name: "one breaker for rejected and other grants", file: "refresh/operation.go", old: `Acquire(ctx, o.row.Rejected)`, new: `Acquire(ctx, false)`, test: "TestRejectedAccountsDelayNobodyOnceTried"},
	{name: "no revalidation after an issuer change", file: "discovery/resolver.go", old: `= 24 * time.Hour`, new: `= 0`, test: "TestIssuerChangeIsUndoneWithin30sOfARollback"},
	{name: "no search for a moved endpoint", file: "discovery/resolver.go", old: `if !oauth.IsEndpointMissing(requestErr) {`, new: `if true {`, test: "TestMovedTokenEndpointIsFoundWithin30s"},
	{name: "no priority for saves", file: "refresh/save.go", old: `storage.PrioritySave`, new: `storage.PriorityRead`, test: "TestSavePrecedesReadsAtARateLimitedStore"},
	{name: "no pacing after a 429", file: "storage/client.go", old: `c.limiter.recordRejected(sentAt, rejection.RetryAfter)`, new: `_ = rejection`, test: "TestListingFinishesAtARateLimitedStore"},
	{name: "a restore undoes a disconnect", file: "cache/cache.go", old: `grant.IsEndedByTombstone(&cached.GrantStatus)`, new: `false`, test: "TestRestoredSnapshotDoesNotUndoADisconnect"},

	{name: "no announcement before a write", file: "cache/update.go", old: `return change.Announce(ctx)`, new: `return nil`, violationPattern: endedConsent},
	{name: "no announcement after a write", file: "record/changes.go", old: `c.Sequence++`, violationPattern: endedConsent + "|grant was lost"},
	{name: "an overflow is ignored", file: "feed/view.go", old: `v.resetAt = now`, test: "TestDisconnectReachesAnotherReplicaAndItsStreamsWithin5s"},
	{name: "a stale read is cached", file: "feed/view.go", old: `case isSuperseded, cached`, new: `case cached`, test: "TestStaleReadAfterADisconnectIsNotCached"},
	{name: "consent is offered on an old feed", file: "feed/reader.go", old: `r.waitForRead(ctx, startedAt)`, new: `true`, violationPattern: "grant was lost"},
}

// TestMutantsAreCaught applies each mutation with a build overlay.
func TestMutantsAreCaught(t *testing.T) {
	out, err := newTestCommand(".").CombinedOutput()
	if err != nil {
		t.Fatalf("the tests fail with no mutation:\n%.2000s", out)
	}
	for _, m := range mutations {
		t.Run(m.name, func(t *testing.T) {
			test, reportPattern := m.test, "--- FAIL: "+m.test
			if test == "" {
				test, reportPattern = "TestSimulation", `seed \d+, .*(`+m.violationPattern+`).*`
			}
			out, _ := newTestCommand("^"+test+"$", "-overlay", writeOverlay(t, m)).CombinedOutput()
			report := regexp.MustCompile(reportPattern).Find(out)
			if report == nil {
				t.Fatalf("%s did not report %q:\n%.2000s", test, reportPattern, out)
			}
			t.Logf("reported: %s", report)
		})
	}
}

// writeOverlay returns the path of a file for the -overlay flag.
func writeOverlay(t *testing.T, m mutation) string {
	t.Helper()
	original := filepath.Join("internal", m.file)
	source, err := os.ReadFile(original)
	if err != nil || strings.Count(string(source), m.old) != 1 {
		t.Fatalf("%s must contain %q exactly once: %v", original, m.old, err)
	}
	mutant, overlay := filepath.Join(t.TempDir(), filepath.Base(original)), filepath.Join(t.TempDir(), "overlay.json")
	overlayJSON, _ := json.Marshal(map[string]map[string]string{"Replace": {original: mutant}})
	for path, text := range map[string]string{mutant: strings.Replace(string(source), m.old, m.new, 1), overlay: string(overlayJSON)} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return overlay
}

func newTestCommand(testPattern string, buildFlags ...string) *exec.Cmd {
	return exec.Command("go", slices.Concat([]string{"test", "-vet=off", "-failfast"}, buildFlags, []string{"-run", testPattern, "-seeds", "2000"})...)
}
