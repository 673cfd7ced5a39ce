package proxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"
)

// unreadBodyTimeout bounds the search for the id of a request that is refused before its body is buffered.
const unreadBodyTimeout = time.Second

// A clientMessage is the part of the agent's JSON-RPC message that the sidecar's own
// responses need. A warm call is never parsed.
type clientMessage struct {
	ID     json.RawMessage `json:"id"`
	Method string          `json:"method"`
	Params struct {
		initializeParams
		Name          string             `json:"name"`
		URI           string             `json:"uri"`
		Notifications subscriptionFilter `json:"notifications"`
		Meta          requestMeta        `json:"_meta"`
	} `json:"params"`

	batch []*clientMessage // if the body is an array; the other fields are then empty
}

// A requestMeta is the part of _meta that every stateless request has.
type requestMeta struct {
	ProtocolVersion    string          `json:"io.modelcontextprotocol/protocolVersion"`
	ClientInfo         implementation  `json:"io.modelcontextprotocol/clientInfo"`
	ClientCapabilities json.RawMessage `json:"io.modelcontextprotocol/clientCapabilities"`
}

type initializeParams struct {
	ProtocolVersion string          `json:"protocolVersion"`
	Capabilities    json.RawMessage `json:"capabilities"`
	ClientInfo      implementation  `json:"clientInfo"`
}

// An implementation is the MCP schema's type of clientInfo and serverInfo.
type implementation struct {
	Name    string `json:"name"`
	Version string `json:"version"`
}

// getMessage parses the request body on its first call. Fields that cannot be decoded stay empty.
func (rc *requestContext) getMessage() *clientMessage {
	if rc.cachedMessage == nil {
		rc.cachedMessage = rc.readMessage()
	}
	return rc.cachedMessage
}

func (rc *requestContext) readMessage() *clientMessage {
	if rc.request.Method != http.MethodPost {
		return new(clientMessage)
	}
	buffered := rc.body.newReader()
	defer buffered.Close()
	if rc.isBodyRead {
		return parseClientMessage(buffered)
	}
	// Some SDKs write the id last. The scan retains no long param, and so needs no budget.
	_ = http.NewResponseController(rc.writer).SetReadDeadline(time.Now().Add(unreadBodyTimeout)) // Caddy supports it
	return parseClientMessage(io.MultiReader(buffered, io.LimitReader(rc.request.Body, 2*max(rc.MaxBody, DefaultMaxBody))))
}

func parseClientMessage(body io.Reader) *clientMessage {
	message := new(clientMessage)
	data, _ := io.ReadAll(truncateParams(body)) // it reads from memory
	if bytes.HasPrefix(bytes.TrimSpace(data), []byte("[")) {
		_ = json.NewDecoder(bytes.NewReader(data)).Decode(&message.batch)
		message.batch = slices.DeleteFunc(message.batch, func(element *clientMessage) bool { return element == nil })
		return message
	}
	err := json.NewDecoder(bytes.NewReader(data)).Decode(message)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return parseTruncatedMessage(data)
	}
	return message
}

// parseTruncatedMessage returns the id and the method, if they precede the end of data.
func parseTruncatedMessage(data []byte) *clientMessage {
	message := new(clientMessage)
	decoder := json.NewDecoder(bytes.NewReader(data))
	_, err := decoder.Token()
	for err == nil {
		name, _ := decoder.Token() // after an error, Decode fails too
		switch name {
		case "id":
			err = decoder.Decode(&message.ID)
		case "method":
			err = decoder.Decode(&message.Method)
		default:
			err = decoder.Decode(new(json.RawMessage))
		}
	}
	return message
}

// listElements returns the messages of a batch, or else m alone.
func (m *clientMessage) listElements() []*clientMessage {
	if m.batch != nil {
		return m.batch
	}
	return []*clientMessage{m}
}

// isRequest reports whether the message expects a response.
func (m *clientMessage) isRequest() bool {
	return m.Method != "" && len(m.ID) > 0 && string(m.ID) != "null"
}

func (m *clientMessage) isInitializeRequest() bool {
	return m.Method == methodInitialize && m.isRequest()
}

// getToolName returns "" unless the method is tools/call.
func (m *clientMessage) getToolName() string {
	if m.Method != "tools/call" {
		return ""
	}
	return m.Params.Name
}
