package proxy

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/mcpversion"
)

// While consent is required or a dependency fails, the sidecar responds as a stub server, so that
// the client's handshake succeeds, and the connect URL or the cause reaches the model.

// stubProtocolVersions are the versions that begin with initialize, newest first.
var stubProtocolVersions = []string{mcpversion.LastWithSessions, "2025-06-18", "2025-03-26", "2024-11-05"}

var stubCapabilities = json.RawMessage(`{"tools":{"listChanged":true},"prompts":{"listChanged":true},"resources":{"listChanged":true}}`)

// isStrict reports whether the agent prefers a failed handshake or list to the stub server's.
func (rc *requestContext) isStrict() bool {
	return strings.EqualFold(rc.request.Header.Get(strictHeader), "true")
}

// isStubbed reports whether the stub server responds to message, in place of the error.
func (f *failure) isStubbed(message *clientMessage) bool {
	switch {
	case f.isAgentError() || !f.rc.isIdentified || f.Step == stepPolicy:
		return false
	case message.isHandshakeOrList() && message.isRequest():
		return !f.rc.isStrict()
	case f.Reason == grantbroker.ConsentRequired:
		return true
	}
	return message.Method == methodInitialized || message.Method == methodPing && f.rc.session.isStub
}

// buildStubResult returns nil for a request that the stub server does not implement.
func (f *failure) buildStubResult(message *clientMessage) *rpcResult {
	result := newEmptyList(message.Method)
	switch {
	case message.Method == methodPing:
		return &rpcResult{}
	case message.Method == methodInitialize:
		result = f.rc.newInitializeResult(message)
	case message.Method == methodDiscover:
		result = f.buildDiscoverResult()
	case message.Method == methodListTools:
		result.Tools = []tool{{Name: f.rc.getConnectToolName(), Description: f.describeConnectTool(), InputSchema: json.RawMessage(`{"type":"object","properties":{}}`)}}
	case message.getToolName() == f.rc.getConnectToolName():
		result = newTextResult(f.text)
	}
	if result != nil {
		result.Meta.Error = f.details
	}
	return result
}

func (f *failure) describeConnectTool() string {
	if f.Reason == grantbroker.ConsentRequired {
		return "The user has not connected " + f.details.Upstream + ", so its tools are hidden. Call this to get the link that connects it."
	}
	return "The tools of " + f.details.Upstream + " are unavailable. Call this to check again. " + f.text
}

// buildDiscoverResult returns nil unless the server is known to have a stateless version: no client
// negotiates twice.
func (f *failure) buildDiscoverResult() *rpcResult {
	version := f.rc.route.PeekProtocolVersion()
	if f.Reason == grantbroker.ConsentRequired {
		version = f.rc.route.LoadProtocolVersion(f.rc.request.Context())
	}
	if !mcpversion.IsStateless(version) {
		return nil
	}
	result := &rpcResult{isCacheable: true, SupportedVersions: []string{version}, Capabilities: stubCapabilities}
	result.Meta.ServerInfo = f.rc.getStubServerInfo()
	return result
}

// writeDiscoverRejection makes a client fall back to initialize, or report f.text if it cannot.
func (f *failure) writeDiscoverRejection(message *clientMessage) {
	type versionDetails struct {
		*errorDetails
		Supported []string `json:"supported"`
		Requested string   `json:"requested,omitempty"`
	}
	details := versionDetails{f.details, stubProtocolVersions, f.rc.getStatelessVersion()}
	// AI SDK's client does not fall back after CodeUnsupported. It does after a 400 whose body has an
	// unknown member, which other clients ignore.
	writeJSON(f.rc.writer, http.StatusBadRequest, struct {
		rpcResponse
		Reason grantbroker.Reason `json:"mcp-sidecar/reason"`
	}{newRPCError(message.ID, mcpversion.CodeUnsupported, f.text, details), f.Reason})
}

func (rc *requestContext) getStubServerInfo() implementation {
	return implementation{Name: rc.route.Name(), Version: "0"}
}

func (rc *requestContext) newInitializeResult(message *clientMessage) *rpcResult {
	return &rpcResult{ProtocolVersion: message.getStubParams().ProtocolVersion, Capabilities: stubCapabilities, ServerInfo: rc.getStubServerInfo()}
}

// newEmptyList returns nil unless method is one of the lists that stubCapabilities declares.
func newEmptyList(method string) *rpcResult {
	switch method {
	case methodListTools:
		return &rpcResult{isCacheable: true, Tools: []tool{}}
	case "prompts/list":
		return &rpcResult{isCacheable: true, Prompts: []struct{}{}}
	case "resources/list":
		return &rpcResult{isCacheable: true, Resources: []struct{}{}}
	case "resources/templates/list":
		return &rpcResult{isCacheable: true, ResourceTemplates: []struct{}{}}
	}
	return nil
}

// getStubParams returns the params of initialize, with a version that the stub server supports.
func (m *clientMessage) getStubParams() initializeParams {
	params := m.Params.initializeParams
	if !slices.Contains(stubProtocolVersions, params.ProtocolVersion) {
		params.ProtocolVersion = stubProtocolVersions[0]
	}
	if params.Capabilities == nil {
		params.Capabilities = json.RawMessage(`{}`)
	}
	return params
}
