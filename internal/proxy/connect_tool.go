package proxy

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
)

func (rc *requestContext) getConnectToolName() string { return connectToolPrefix + rc.route.Name() }

// serveConnectTool responds to a call of the stub server's tool, in any session.
func (rc *requestContext) serveConnectTool(ctx context.Context) error {
	// Only the upstream knows whether it still accepts the user's token.
	status, tokenSent, err := rc.probeToolList(ctx)
	switch {
	case err != nil:
		return err
	case status == http.StatusForbidden && tokenSent:
		return errorf(grantbroker.TokenRejected, stepForward, "the server answered %d to %s", status, methodListTools)
	case !isSuccessStatus(status):
		return newStatusError(status, methodListTools)
	}
	state := " is connected."
	if !tokenSent {
		state = " is not connected, but lists its tools without an account."
	}
	rc.countRequest(outcomeForwarded)
	rc.writeResult(newTextResult(rc.route.Name() + state + " List the tools again to see its own."))
	return nil
}

// probeToolList sends tools/list in the agent's session, and discards the result.
func (rc *requestContext) probeToolList(ctx context.Context) (status int, tokenSent bool, err error) {
	outgoing := upstreamRequest{method: http.MethodPost, isInternal: true, isRepeatable: true, rpcMethod: methodListTools,
		protocolVersion: rc.request.Header.Get(protocolVersionHeader)}
	params := "{}"
	if version := rc.getStatelessVersion(); version != "" && !rc.session.isStub {
		meta := rc.getMessage().Params.Meta
		outgoing.protocolVersion = version
		params = `{"_meta":{` + formatMetaMembers(version, meta.ClientInfo, meta.ClientCapabilities) + `}}`
	}
	outgoing.body = newSmallBody(fmt.Appendf(nil, `{"jsonrpc":"2.0","id":"mcp-sidecar-%s","method":%q,"params":%s}`, rand.Text(), methodListTools, params))
	resp, call, err := rc.callInSession(ctx, outgoing)
	if err != nil {
		return 0, false, err
	}
	defer resp.Body.Close()
	response, err := rc.awaitResponse(ctx, resp, methodListTools)
	if err != nil {
		return 0, false, err
	}
	if response.Error.Code == codeMethodNotFound { // a server without tools
		return http.StatusOK, call.HasToken(), nil
	}
	return resp.StatusCode, call.HasToken(), nil
}
