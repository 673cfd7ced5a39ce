//go:build chaos

package chaos

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/tests/harness"
	"github.com/mcpsidecar/mcp-sidecar/tests/servers"
)

// alternateWith401 makes the server answer each account's requests with a 401 and with other, in turn.
func (env *testEnvironment) alternateWith401(other servers.Interceptor) {
	reject := servers.ReplyWith(http.StatusUnauthorized, "", "WWW-Authenticate", `Bearer error="invalid_token"`)
	var mu sync.Mutex // guards requestCounts
	requestCounts := map[string]int{}
	env.Notes.Intercept(servers.MCPPath, func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		access, _ := env.Issuer.Introspect(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		mu.Lock()
		requestCounts[access.Account]++
		shouldReject := requestCounts[access.Account]%2 == 1
		mu.Unlock()
		if shouldReject {
			reject(w, r, server)
		} else {
			other(w, r, server)
		}
	})
}

func TestFlakyServerCausesFewRefreshes(t *testing.T) {
	t.Parallel()
	const minuteCount = 3
	for name, other := range map[string]servers.Interceptor{
		"200": func(w http.ResponseWriter, r *http.Request, server http.Handler) { server.ServeHTTP(w, r) },
		"429": servers.ReplyWith(http.StatusTooManyRequests, "rate limit exceeded"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			users := generateUsers("user", 50)
			env := newTestEnvironment(harness.NewFleet(t), users...)
			env.alternateWith401(other)
			traffic := env.runTraffic(users, minuteCount*time.Minute)

			// A user's minutes start at that user's first token request, as the token bucket's refills do.
			var maxCounts [minuteCount]int
			for _, user := range users {
				sent := env.refreshTimes(user)
				if len(sent) == 0 {
					t.Fatalf("token requests for %s = 0, expected at least 1", user)
				}
				for minute := range maxCounts {
					maxCounts[minute] = max(maxCounts[minute], countInMinute(sent, sent[0].Add(time.Duration(minute)*time.Minute)))
				}
			}
			t.Logf("the server alternates 401 and %s for 50 users: calls %v; %d token requests, at most %v for a user in each minute",
				name, traffic.outcomes, len(env.refreshTimes()), maxCounts)
			assertAtMost(t, "a user's token requests in the first minute", maxCounts[0], 4)
			for _, count := range maxCounts[1:] {
				assertAtMost(t, "a user's token requests in a later minute", count, 1)
			}
			assertEqual(t, "calls that ask for consent", traffic.outcomes["consent_required"], 0)
		})
	}
}
