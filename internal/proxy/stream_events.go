package proxy

import (
	"encoding/json"
	"fmt"
	"net/http"
)

// The events that the sidecar itself writes to a notificationStream.

const (
	methodAcknowledged = "notifications/subscriptions/acknowledged"
	allListsFilter     = `{"toolsListChanged":true,"promptsListChanged":true,"resourcesListChanged":true}`
	heartbeatEvent     = ":\n\n"
)

// A subscriptionFilter is the notifications param of subscriptions/listen and of its acknowledgement.
type subscriptionFilter struct {
	Tools        bool     `json:"toolsListChanged,omitempty"`
	Prompts      bool     `json:"promptsListChanged,omitempty"`
	Resources    bool     `json:"resourcesListChanged,omitempty"`
	ResourceURIs []string `json:"resourceSubscriptions,omitempty"`
}

func (f subscriptionFilter) isEmpty() bool {
	return !f.Tools && !f.Prompts && !f.Resources && len(f.ResourceURIs) == 0
}

type rpcNotification struct {
	JSONRPC string             `json:"jsonrpc"`
	Method  string             `json:"method"`
	Params  notificationParams `json:"params,omitzero"`
}

type notificationParams struct {
	Notifications *subscriptionFilter `json:"notifications,omitempty"`
	Meta          resultMeta          `json:"_meta,omitzero"`
}

func formatEvent[T rpcNotification | rpcResponse](message T) []byte {
	encoded, _ := json.Marshal(message) // every raw value came from a decoder
	return fmt.Appendf(nil, "event: message\ndata: %s\n\n", encoded)
}

func (rc *requestContext) writeStreamHeader() {
	rc.writer.Header().Set("Content-Type", eventStreamType)
	rc.writer.Header().Set("Cache-Control", "no-store")
	rc.writer.WriteHeader(http.StatusOK)
}

// writeEvent ignores errors: if the agent has disconnected, the request's context ends the stream.
func (s *notificationStream) writeEvent(event []byte) {
	_, _ = s.writer.Write(event)
	_ = http.NewResponseController(s.writer).Flush()
}

func (s *notificationStream) formatNotification(method string, filter *subscriptionFilter) []byte {
	return formatEvent(rpcNotification{"2.0", method, notificationParams{filter, resultMeta{SubscriptionID: s.getMessage().ID}}})
}

// takeAcknowledgement returns the first event of subscriptions/listen, or nil if the client has it.
func (s *notificationStream) takeAcknowledgement() []byte {
	if !s.isListen() || s.isAcknowledged {
		return nil
	}
	s.isAcknowledged = true
	return s.formatNotification(methodAcknowledged, &s.getMessage().Params.Notifications)
}

// announceListChanges sends the list_changed notifications that the client has asked for.
func (s *notificationStream) announceListChanges() {
	filter := subscriptionFilter{Tools: true, Prompts: true, Resources: true}
	switch {
	case s.isListen():
		filter = s.getMessage().Params.Notifications
	case !s.session.isStub: // the server may not have declared the other lists
		filter = subscriptionFilter{Tools: true}
	}
	if filter.Tools {
		s.writeEvent(s.formatNotification("notifications/tools/list_changed", nil))
	}
	if filter.Prompts {
		s.writeEvent(s.formatNotification("notifications/prompts/list_changed", nil))
	}
	if filter.Resources {
		s.writeEvent(s.formatNotification("notifications/resources/list_changed", nil))
	}
}

// writeStreamEnd writes the result that ends subscriptions/listen gracefully. For a GET it writes a
// comment, since Caddy's write deadline has passed after a quiet minute, and only a write renews it.
func (s *notificationStream) writeStreamEnd() {
	if !s.isListen() {
		s.writeEvent([]byte(heartbeatEvent))
		return
	}
	id := s.getMessage().ID
	s.writeEvent(formatEvent(rpcResponse{JSONRPC: "2.0", ID: id, Result: &rpcResult{ResultType: resultTypeComplete, Meta: resultMeta{SubscriptionID: id}}}))
}
