package proxy

import (
	"encoding/json"
	"net/http"

	"github.com/mcpsidecar/mcp-sidecar/internal/mcpversion"
)

const resultTypeComplete = "complete"

type rpcResponse struct {
	JSONRPC string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id"`
	Result  *rpcResult      `json:"result,omitempty"`
	Error   *rpcError       `json:"error,omitempty"`
}

type rpcError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	Data    any    `json:"data"`
}

// An rpcResult has the fields of every result that the sidecar writes.
type rpcResult struct {
	Content []textContent `json:"content,omitzero"`
	IsError bool          `json:"isError,omitempty"`

	ProtocolVersion   string          `json:"protocolVersion,omitempty"`
	SupportedVersions []string        `json:"supportedVersions,omitempty"`
	Capabilities      json.RawMessage `json:"capabilities,omitempty"`
	ServerInfo        implementation  `json:"serverInfo,omitzero"`

	Tools             []tool     `json:"tools,omitzero"`
	Prompts           []struct{} `json:"prompts,omitzero"`
	Resources         []struct{} `json:"resources,omitzero"`
	ResourceTemplates []struct{} `json:"resourceTemplates,omitzero"`
	isCacheable       bool

	ResultType      string `json:"resultType,omitempty"`
	TTLMilliseconds *int   `json:"ttlMs,omitempty"`
	CacheScope      string `json:"cacheScope,omitempty"`

	Meta resultMeta `json:"_meta,omitzero"`
}

type resultMeta struct {
	Error          *errorDetails   `json:"mcp-sidecar/error,omitempty"`
	ServerInfo     implementation  `json:"io.modelcontextprotocol/serverInfo,omitzero"`
	SubscriptionID json.RawMessage `json:"io.modelcontextprotocol/subscriptionId,omitempty"`
}

type textContent struct {
	Type string `json:"type"`
	Text string `json:"text"`
}

type tool struct {
	Name        string          `json:"name"`
	Description string          `json:"description"`
	InputSchema json.RawMessage `json:"inputSchema"`
}

func newTextResult(text string) *rpcResult { return &rpcResult{Content: []textContent{{"text", text}}} }

func newRPCError(id json.RawMessage, code int, text string, data any) rpcResponse {
	return rpcResponse{JSONRPC: "2.0", ID: id, Error: &rpcError{code, text, data}}
}

// getStatelessVersion returns the request's protocol version if that is stateless, or else "".
func (rc *requestContext) getStatelessVersion() string {
	return mcpversion.SelectStateless([]string{rc.request.Header.Get(protocolVersionHeader), rc.getMessage().Params.Meta.ProtocolVersion})
}

// newRPCResponse adds to result the fields that stateless versions require, and earlier ones forbid.
func (rc *requestContext) newRPCResponse(message *clientMessage, result *rpcResult) rpcResponse {
	if message.Method == methodDiscover || rc.getStatelessVersion() != "" && message.Method != methodInitialize {
		result.ResultType = resultTypeComplete
		if result.isCacheable {
			result.TTLMilliseconds, result.CacheScope = new(0), "private"
		}
	}
	return rpcResponse{JSONRPC: "2.0", ID: message.ID, Result: result}
}

// writeResult responds to the agent's request.
func (rc *requestContext) writeResult(result *rpcResult) {
	writeJSON(rc.writer, http.StatusOK, rc.newRPCResponse(rc.getMessage(), result))
}

func writeJSON[T any](w http.ResponseWriter, status int, value T) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false) // keeps a URL readable
	_ = encoder.Encode(value)    // fails only if the agent has disconnected
}
