package proxy

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/maypok86/otter/v2"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/contentcoding"
)

// No MCP client restarts its session by itself. So once its user has connected, a stub
// session is bridged to a session that the sidecar opens at the upstream.

const (
	maxBridges                 = 20_000 // an evicted bridge is reopened on its next use
	maxInitializeResponseBytes = maxBufferedBytes
)

var (
	// errBridgeConsentChanged is returned instead of a send, so the request can go to a new bridge.
	errBridgeConsentChanged = newBridgeError("the user's consent has changed; the next request opens another session")
	errBridgeSessionEnded   = newBridgeError("the server has ended the session; the next request opens another")
)

func newBridgeError(format string, args ...any) error {
	return errorf(grantbroker.UpstreamUnavailable, stepSession, format, args...)
}

// A bridge is the upstream session of one stub session.
type bridge struct {
	handshakeLock chan struct{} // of capacity 1; serializes handshakes, and guards the writes to the fields below
	opened        chan struct{} // closed once the fields below are set; they are then read-only

	sessionID       string // empty if the upstream has no sessions
	protocolVersion string
	cookieJar       *cookieJar
	metaMembers     string // to add to each request, if the upstream has only stateless versions
}

func (b *bridge) isTranslated() bool { return b.isOpen() && b.metaMembers != "" }

func (b *bridge) isOpen() bool {
	select {
	case <-b.opened:
		return true
	default:
		return false
	}
}

type bridgeKey struct{ upstreamURL, sessionSignature string }

type bridgeCache = otter.Cache[bridgeKey, *bridge]

func newBridgeCache() *bridgeCache {
	return otter.Must(&otter.Options[bridgeKey, *bridge]{MaximumSize: maxBridges})
}

func (rc *requestContext) getBridgeKey() bridgeKey {
	return bridgeKey{rc.route.URL().String(), strings.Clone(rc.session.getSignature())}
}

func (rc *requestContext) getOrCreateBridge() *bridge {
	b, _ := rc.Shared.bridges.SetIfAbsent(rc.getBridgeKey(), &bridge{handshakeLock: make(chan struct{}, 1), opened: make(chan struct{})})
	return b
}

// removeBridge removes b from the cache, unless another request has already replaced it.
func (rc *requestContext) removeBridge(b *bridge) {
	rc.Shared.bridges.ComputeIfPresent(rc.getBridgeKey(), func(current *bridge) (*bridge, otter.ComputeOp) {
		if current != b {
			return current, otter.CancelOp
		}
		return nil, otter.InvalidateOp
	})
}

// openBridge repeats at the upstream the handshake that the client made with the stub server, unless
// b is open. While the user is not connected, it fails as any call does.
func (rc *requestContext) openBridge(ctx context.Context, b *bridge) error {
	if b.isOpen() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, rc.route.HandshakeTimeout())
	defer cancel()
	select {
	case b.handshakeLock <- struct{}{}:
		defer func() { <-b.handshakeLock }()
	case <-ctx.Done():
		return rc.classifyTransportError(ctx, errNotSent)
	}
	if b.isOpen() {
		return nil
	}
	if err := rc.sendHandshake(ctx, b); err != nil {
		return err
	}
	close(b.opened)
	return nil
}

// sendHandshake sets the fields of b.
func (rc *requestContext) sendHandshake(ctx context.Context, b *bridge) error {
	var params initializeParams
	encodedParams, err := rc.session.decodeInitializeParams()
	if err == nil {
		err = json.Unmarshal(encodedParams, &params)
	}
	if err != nil {
		return newRequestError(reasonWrongSession, "the %s header is malformed", sessionHeader)
	}
	outgoing := upstreamRequest{method: http.MethodPost, isInternal: true, cookieJar: new(cookieJar),
		body: newSmallBody(fmt.Appendf(nil, `{"jsonrpc":"2.0","id":"mcp-sidecar","method":"initialize","params":%s}`, encodedParams))}
	resp, call, err := rc.callUpstream(ctx, outgoing)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	response, err := rc.awaitResponse(ctx, resp, methodInitialize)
	if err != nil {
		return err
	}
	call.LearnProtocolVersion()
	if version := response.getRequiredStatelessVersion(); version != "" {
		// The client's capabilities are omitted: a stateless server uses them through input_required.
		b.protocolVersion, b.metaMembers = version, formatMetaMembers(version, params.ClientInfo, nil)
		return nil
	}
	outgoing.sessionID, outgoing.protocolVersion = resp.Header.Get(sessionHeader), readProtocolVersion(resp)
	if outgoing.protocolVersion == "" {
		return newBridgeError("the server answered %d and would not continue the session that began before the user connected; make a new MCP client", resp.StatusCode)
	}

	outgoing.body = newSmallBody([]byte(`{"jsonrpc":"2.0","method":"notifications/initialized"}`))
	acknowledgement, _, err := rc.callUpstream(ctx, outgoing)
	if err != nil {
		return err
	}
	acknowledgement.Body.Close()
	b.sessionID, b.protocolVersion, b.cookieJar = outgoing.sessionID, outgoing.protocolVersion, outgoing.cookieJar
	return nil
}

// readProtocolVersion returns the negotiated version in the response to initialize, which is
// JSON or an event stream. It returns "" if there is none.
func readProtocolVersion(resp *http.Response) string {
	var message struct {
		Result initializeParams `json:"result"`
	}
	contentcoding.DecodeResponse(resp)
	body := io.LimitReader(resp.Body, maxInitializeResponseBytes)
	if !isEventStream(resp.Header) {
		_ = json.NewDecoder(body).Decode(&message) // the caller reports the missing version
		return message.Result.ProtocolVersion
	}
	events := &eventReader{source: body, maxEventBytes: maxInitializeResponseBytes}
	for {
		event, err := events.readEvent()
		if err != nil {
			return message.Result.ProtocolVersion
		}
		err = json.Unmarshal(getEventData(event), &message)
		if err == nil && message.Result.ProtocolVersion != "" {
			return message.Result.ProtocolVersion
		}
	}
}
