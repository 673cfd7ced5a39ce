package vaultstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/vault/api"
	"go.uber.org/zap"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

const (
	defaultServiceAccountTokenFile = "/var/run/secrets/kubernetes.io/serviceaccount/token" //nolint:gosec // A path.

	minErrorTTL = time.Second // how long the error of a failed login or mount check is cached

	// A token keeps the policy names that its role had at login, so a corrected role needs a new token.
	// While Vault denies requests, the interval between logins doubles within these bounds.
	minDeniedLoginInterval = time.Minute
	maxDeniedLoginInterval = 5 * time.Minute
)

// A login is one Vault token.
type login struct {
	client    *api.Client
	mount     *mountChecker
	ttl       time.Duration // zero for a token that does not expire
	renewable bool

	createdAt           time.Time
	deniedLoginInterval time.Duration // before this age, a denial causes no new login
	wasDenied           atomic.Bool
}

// A requestFunc sends requests to a mount that has passed its check.
type requestFunc func(*api.Client, *mountSettings) error

func (l *login) runRequest(ctx context.Context, request requestFunc) error {
	settings, err := l.mount.getSettings(ctx)
	if err != nil {
		return err
	}
	return sanitizeVaultError(request(l.client, settings))
}

// getErrorTTL returns how long after err its request must not be repeated.
func getErrorTTL(err error) time.Duration {
	if rejection, isRateLimited := errors.AsType[*grantbroker.RateLimitError](err); isRateLimited {
		return min(max(rejection.RetryAfter, minErrorTTL), time.Minute)
	}
	return minErrorTTL
}

// A session stays logged in under one Config, from its first use until close.
type session struct {
	cfg        Config
	baseClient *api.Client
	getLogger  func() *zap.Logger
	// loginTask caches only errors. A successful login is in current.
	loginTask background.Task[*login]

	mu           sync.Mutex // guards the fields below
	current      *login
	renewalTimer *time.Timer
	closed       bool
}

// runWithLogin runs request, and once more after a new login if Vault rejects the
// token. A request that was denied had no effect.
func (s *session) runWithLogin(ctx context.Context, request requestFunc) error {
	l, err := s.getLogin(ctx, nil)
	if err != nil {
		return err
	}
	err = l.runRequest(ctx, request)
	denial, isDenied := matchVaultError(err, http.StatusForbidden)
	if !isDenied {
		return err
	}
	if !denial.containsMessage("invalid token") {
		l.wasDenied.Store(true)
		if !s.shouldReplaceDeniedLogin(l) {
			return err
		}
	}
	l, err = s.getLogin(ctx, l)
	if err != nil {
		return err
	}
	return l.runRequest(ctx, request)
}

// shouldReplaceDeniedLogin reports whether a new login is due, after a policy denied a request of l.
func (s *session) shouldReplaceDeniedLogin(l *login) bool {
	if s.cfg.Auth.createsToken() {
		return time.Since(l.createdAt) >= l.deniedLoginInterval
	}
	token, err := s.cfg.Auth.readCredential()
	return err == nil && token != l.client.Token()
}

// getLogin returns a login other than stale.
func (s *session) getLogin(ctx context.Context, stale *login) (*login, error) {
	if current := s.getCurrentLogin(stale); current != nil {
		return current, nil
	}
	l, err := s.loginTask.Do(ctx, nil, errcode.StepStore, func(ctx context.Context) (*login, time.Duration, error) {
		// Another run may have finished since the check above.
		if current := s.getCurrentLogin(stale); current != nil {
			return current, 0, nil
		}
		l, err := s.replaceLogin(ctx)
		if err != nil {
			return nil, getErrorTTL(err), err
		}
		return l, 0, nil
	})
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("logging in to Vault: %w", ctx.Err())
	}
	return l, err
}

// getCurrentLogin returns nil if there is no login, or if it is stale.
func (s *session) getCurrentLogin(stale *login) *login {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == stale {
		return nil
	}
	return s.current
}

// getWriteTimeout returns the timeout of a login or a renewal.
func (s *session) getWriteTimeout() time.Duration { return 2 * s.cfg.GetTimeout() }

// replaceLogin logs in, and makes the new login current.
func (s *session) replaceLogin(ctx context.Context) (*login, error) {
	ctx, cancel := context.WithTimeout(ctx, s.getWriteTimeout())
	defer cancel()
	l, err := s.logIn(ctx)
	if err != nil {
		return nil, fmt.Errorf("logging in to Vault by %s: %w", cmp.Or(string(s.cfg.Auth.Method), "VAULT_TOKEN"), sanitizeVaultError(err))
	}
	s.getLogger().Info("logged in to Vault", zap.Duration("ttl", l.ttl))
	if s.cfg.skipsVerification() {
		s.getLogger().Warn("VAULT_SKIP_VERIFY is set, so Vault's certificate is not verified; set ca_file in the `vault` block")
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil && s.current.wasDenied.Load() {
		l.deniedLoginInterval = min(2*s.current.deniedLoginInterval, maxDeniedLoginInterval)
	}
	s.current = l
	s.scheduleRenewalLocked(l, l.ttl, 0)
	return l, nil
}

func (s *session) logIn(ctx context.Context) (*login, error) {
	auth := s.cfg.Auth
	credential, err := auth.readCredential()
	if err != nil {
		return nil, err
	}
	// Unlike Clone, this reads no certificate file.
	client := s.baseClient.WithNamespace(s.baseClient.Namespace())
	l := &login{client: client, mount: &mountChecker{client: client, cfg: s.cfg, getLogger: s.getLogger},
		createdAt: time.Now(), deniedLoginInterval: minDeniedLoginInterval}

	var secret *api.Secret
	if !auth.createsToken() {
		client.SetToken(credential)
		secret, err = client.Auth().Token().LookupSelfWithContext(ctx)
		if denial, ok := matchVaultError(sanitizeVaultError(err), http.StatusForbidden); ok && !denial.containsMessage("invalid token") {
			return l, nil // without the default policy a token cannot be renewed, but it works
		}
	} else {
		secret, err = auth.requestToken(ctx, client, credential)
	}
	if err != nil {
		return nil, err
	}
	l.renewable, err = secret.TokenIsRenewable()
	if err != nil {
		return nil, err
	}
	l.ttl, err = secret.TokenTTL()
	return l, err
}

// requestToken logs in by AppRole, Kubernetes or JWT, and sets the token on client.
func (a Auth) requestToken(ctx context.Context, client *api.Client, credential string) (*api.Secret, error) {
	body := map[string]any{"role": a.Role, "jwt": credential}
	if a.Method == AppRole {
		body = map[string]any{"role_id": a.Role, "secret_id": credential}
	}
	client.ClearToken()
	secret, err := client.Logical().WriteWithContext(ctx, "auth/"+cmp.Or(a.Mount, string(a.Method))+"/login", body)
	if err != nil {
		return nil, err
	}
	if secret == nil || secret.Auth == nil {
		return nil, errors.New("the reply has no token")
	}
	client.SetToken(secret.Auth.ClientToken)
	return secret, nil
}

func (a Auth) readCredential() (string, error) {
	if a.Method != EnvToken {
		return secretfile.Read(cmp.Or(a.File, defaultServiceAccountTokenFile))
	}
	if token := strings.TrimSpace(os.Getenv(api.EnvVaultToken)); token != "" {
		return token, nil
	}
	return "", errors.New("VAULT_TOKEN is not set: set it, or add an `auth` line to the `vault` block")
}

// scheduleRenewalLocked renews l after half of remainingTTL, but not before minDelay, and cancels the
// previous timer. The caller holds mu.
func (s *session) scheduleRenewalLocked(l *login, remainingTTL, minDelay time.Duration) {
	if s.renewalTimer != nil {
		s.renewalTimer.Stop()
	}
	if remainingTTL > 0 && !s.closed {
		delay := max(remainingTTL/2, minDelay, minErrorTTL/2)
		s.renewalTimer = time.AfterFunc(delay, func() { s.renewLogin(l, remainingTTL-delay) })
	}
}

// renewLogin renews l and checks the mount, or schedules another attempt. If the token expires
// first, the next request logs in.
func (s *session) renewLogin(l *login, remainingTTL time.Duration) {
	var minDelay time.Duration
	renewed, renewedTTL, err := s.extendOrReplaceLogin(l)
	if err == nil {
		remainingTTL = renewedTTL
		renewed.mount.startCheck()
	} else {
		minDelay = getErrorTTL(err)
		s.getLogger().Warn("renewing the Vault login failed", zap.String("step", errcode.StepStore), zap.Error(err))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == l {
		s.scheduleRenewalLocked(l, remainingTTL, minDelay)
	}
}

// extendOrReplaceLogin logs in again if Vault grants at most half of the token's original TTL.
func (s *session) extendOrReplaceLogin(l *login) (renewed *login, ttl time.Duration, err error) {
	ttl, err = l.extendToken(s.getWriteTimeout())
	if _, isRateLimited := errors.AsType[*grantbroker.RateLimitError](err); isRateLimited {
		return nil, 0, err // a login would count against the same quota
	}
	if ttl > l.ttl/2 {
		return l, ttl, nil
	}
	renewed, err = s.getLogin(context.Background(), l)
	if err != nil {
		return nil, 0, err
	}
	return renewed, renewed.ttl, nil
}

// extendToken returns the token's new TTL, or zero if the token was not renewed.
func (l *login) extendToken(timeout time.Duration) (time.Duration, error) {
	if !l.renewable {
		return 0, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	secret, err := l.client.Auth().Token().RenewSelfWithContext(ctx, 0)
	if err != nil {
		return 0, err
	}
	return secret.TokenTTL()
}

func (s *session) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.scheduleRenewalLocked(nil, 0, 0)
}
