package proxy

import (
	"context"
	"errors"
	"net/http"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

// serveStubSession serves a request of kindOther whose session id the stub server issued.
func (rc *requestContext) serveStubSession(ctx context.Context) error {
	b, message := rc.getOrCreateBridge(), rc.getMessage()
	hasUpstreamSession := b.isOpen() && !b.isTranslated()
	switch {
	case rc.request.Method == http.MethodDelete:
		defer rc.removeBridge(b)
		if !hasUpstreamSession {
			rc.writeAcknowledgement(http.StatusNoContent)
			return nil
		}
	case message.Method != "" && !message.isRequest() && !hasUpstreamSession:
		rc.writeAcknowledgement(http.StatusAccepted)
		return nil
	}
	if err := rc.openBridge(ctx, b); err != nil {
		return err
	}
	switch {
	case message.batch != nil && rc.body.size <= maxSplitBatchBytes:
		return rc.serveBatchElements()
	case message.Method == methodPing && b.isTranslated():
		rc.countRequest(outcomeForwarded)
		rc.writeResult(&rpcResult{})
		return nil
	}
	return rc.forwardRequest(ctx)
}

// callInSession is callUpstream in the agent's session, or in its bridge if it is a stub session.
func (rc *requestContext) callInSession(ctx context.Context, outgoing upstreamRequest) (*http.Response, *grantbroker.Call, error) {
	if !rc.session.isStub {
		outgoing.sessionID = rc.session.id
		return rc.callUpstream(ctx, outgoing)
	}
	resp, call, err := rc.callBridge(ctx, outgoing)
	if errors.Is(err, errBridgeConsentChanged) || errors.Is(err, errBridgeSessionEnded) && outgoing.isRepeatable {
		return rc.callBridge(ctx, outgoing)
	}
	return resp, call, err
}

// callBridge opens the session's bridge if necessary, and removes one that can no longer be used.
func (rc *requestContext) callBridge(ctx context.Context, outgoing upstreamRequest) (*http.Response, *grantbroker.Call, error) {
	b := rc.getOrCreateBridge()
	if err := rc.openBridge(ctx, b); err != nil {
		return nil, nil, err
	}
	outgoing.sessionID, outgoing.protocolVersion, outgoing.cookieJar = b.sessionID, b.protocolVersion, b.cookieJar
	if b.isTranslated() {
		outgoing = rc.translateRequest(outgoing, b.metaMembers)
	}
	resp, call, err := rc.callUpstream(ctx, outgoing)
	// Some servers that offer no stream answer 404 to a GET.
	mayLackStream := outgoing.isStream && !rc.isResumption()
	if err == nil && resp.StatusCode == http.StatusNotFound && b.sessionID != "" && !mayLackStream {
		resp.Body.Close()
		err = errBridgeSessionEnded
	}
	if errors.Is(err, errBridgeConsentChanged) || errors.Is(err, errBridgeSessionEnded) {
		rc.removeBridge(b)
	}
	if err == nil && b.isTranslated() && !outgoing.isInternal {
		err = rc.translateResponse(ctx, resp)
	}
	if err != nil {
		return nil, nil, err
	}
	return resp, call, nil
}

// writeAcknowledgement responds as the stub server to a request that needs no upstream session.
func (rc *requestContext) writeAcknowledgement(status int) {
	rc.countRequest(outcome(grantbroker.ConsentRequired))
	rc.writer.Header().Set(errorHeader, string(grantbroker.ConsentRequired))
	rc.writer.WriteHeader(status)
}
