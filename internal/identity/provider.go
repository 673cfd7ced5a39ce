package identity

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/background"
	"github.com/mcpsidecar/mcp-sidecar/internal/errcode"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

const (
	// A key set older than keysSoftTTL is refreshed in the background. After keysHardTTL
	// callers wait for the refresh, which bounds how long a withdrawn key is accepted.
	keysSoftTTL = 4 * time.Minute
	keysHardTTL = 5 * time.Minute
	// keysMinInterval separates the fetches that unknown keys or errors cause.
	keysMinInterval = 5 * time.Second

	fetchTimeout = 10 * time.Second
)

const stepIdentity = "identity"

// A Provider is an issuer of JWTs that the operator trusts. Its keys may rotate.
type Provider struct {
	Issuer string
	// Keys is the URL or file of a JWK set. The default is in the issuer's metadata.
	Keys       string
	HTTPClient oauth.HTTPClient

	refreshTask background.Task[*providerSnapshot]

	mu            sync.Mutex        // guards the fields below
	snapshot      *providerSnapshot // from the last successful fetch
	lastAttemptAt time.Time         // when the last fetch ended, with or without an error
	unknownKeyAt  time.Time         // when an unknown key last caused a fetch
}

// A providerSnapshot is the result of one successful fetch.
type providerSnapshot struct {
	metadata  oauth.IssuerMetadata
	keys      oauth.KeySet
	fetchedAt time.Time
}

// getSnapshot returns the provider's metadata and keys. It waits for a fetch unless one has
// ended within keysHardTTL. While fetches fail, the last snapshot stays in use, so an outage
// of the provider delays callers at most once in keysHardTTL.
func (p *Provider) getSnapshot(ctx context.Context) (*providerSnapshot, error) {
	p.mu.Lock()
	cached, lastAttemptAt := p.snapshot, p.lastAttemptAt
	p.mu.Unlock()

	if cached != nil && time.Since(lastAttemptAt) < keysHardTTL {
		if time.Since(cached.fetchedAt) >= keysSoftTTL {
			p.refreshTask.Start(nil, p.refreshSnapshot)
		}
		return cached, nil
	}
	fetched, err := p.waitForRefresh(ctx)
	if err != nil && cached != nil && ctx.Err() == nil {
		return cached, nil
	}
	return fetched, err
}

// refetchForUnknownKey returns a new snapshot. Within keysMinInterval of the last such fetch,
// it returns the result of the latest fetch instead.
func (p *Provider) refetchForUnknownKey(ctx context.Context) (*providerSnapshot, error) {
	p.mu.Lock()
	if time.Since(p.unknownKeyAt) >= keysMinInterval {
		p.unknownKeyAt = time.Now()
		p.refreshTask.Invalidate()
	}
	p.mu.Unlock()
	return p.waitForRefresh(ctx)
}

func (p *Provider) waitForRefresh(ctx context.Context) (*providerSnapshot, error) {
	snapshot, err := p.refreshTask.Do(ctx, nil, stepIdentity, p.refreshSnapshot)
	if err != nil {
		return nil, classifyFetchError(err)
	}
	return snapshot, nil
}

func classifyFetchError(cause error) error {
	e := &errcode.Error{Reason: errcode.IssuerUnavailable, Step: stepIdentity, RetryAfter: keysMinInterval, Cause: cause,
		Message: "the keys that identify users could not be fetched"}
	if requestErr, ok := errors.AsType[*oauth.Error](cause); ok && requestErr.Kind != oauth.KindTransient && requestErr.Kind != oauth.KindUnknownOutcome {
		e.Reason, e.Message = errcode.Misconfigured, e.Message+": "+requestErr.Detail
	}
	return e
}

// refreshSnapshot is the work of refreshTask.
func (p *Provider) refreshSnapshot(ctx context.Context) (*providerSnapshot, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	fetched, err := p.fetchSnapshot(ctx)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastAttemptAt = time.Now()
	if err == nil {
		p.snapshot = fetched
	}
	return fetched, keysMinInterval, err
}

func (p *Provider) fetchSnapshot(ctx context.Context) (*providerSnapshot, error) {
	fetched := &providerSnapshot{metadata: oauth.IssuerMetadata{Issuer: p.Issuer, KeysURL: p.Keys}, fetchedAt: time.Now()}
	if p.Keys == "" {
		found, err := p.HTTPClient.FetchProviderMetadata(ctx, p.Issuer, "issuer")
		if err != nil {
			return nil, err
		}
		fetched.metadata = found.Document
	} else if !strings.Contains(p.Keys, "://") {
		var err error
		fetched.keys, err = ReadKeys(p.Keys)
		return fetched, err
	}
	found, err := p.HTTPClient.FetchKeySet(ctx, fetched.metadata.KeysURL)
	fetched.keys = found.Document
	return fetched, err
}

// ReadKeys reads a JWK set from a file.
func ReadKeys(path string) (keys oauth.KeySet, err error) {
	text, err := secretfile.Read(path)
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal([]byte(text), &keys)
	if err != nil || len(keys) == 0 {
		return nil, fmt.Errorf("%s is not a JWK set with a public key", path)
	}
	return keys, nil
}
