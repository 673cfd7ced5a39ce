package proxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/internal/contentcoding"
)

// Some servers put their challenge in the JSON-RPC response, as
// _meta["mcp/www_authenticate"]. Only the response to a call without a token is inspected.

const (
	// maxInspectedBytes bounds the buffer for one JSON body or one event. A larger one is
	// forwarded without inspection.
	maxInspectedBytes = 256 << 10
	// firstMessageTimeout is how long a stream's header and comments are buffered while no
	// message has arrived. Until they are sent, a challenge can get an ordinary HTTP response.
	firstMessageTimeout = time.Second
)

// challengeMeta is an object that may have the challenge, as a string or an array of strings.
type challengeMeta struct {
	Challenge json.RawMessage `json:"mcp/www_authenticate"`
}

// A serverMessage is the part of a server's JSON-RPC message that the inspection reads.
type serverMessage struct {
	ID     json.RawMessage `json:"id"`
	Method string          `json:"method"`
	Params struct {
		Notifications subscriptionFilter `json:"notifications"`
	} `json:"params"`
	Result *struct {
		ResultType string        `json:"resultType"`
		IsError    bool          `json:"isError"`
		Meta       challengeMeta `json:"_meta"`
	} `json:"result"`
	Error struct {
		Code int           `json:"code"`
		Meta challengeMeta `json:"_meta"`
		Data struct {
			challengeMeta
			Supported []string      `json:"supported"`
			Meta      challengeMeta `json:"_meta"`
		} `json:"data"`
	} `json:"error"`
}

func parseServerMessage(data []byte) *serverMessage {
	message := new(serverMessage)
	_ = json.Unmarshal(data, message) // fields of another type stay empty
	return message
}

func (m *serverMessage) isResponse() bool { return m.Method == "" && m.ID != nil }

func (m *serverMessage) isSuccess() bool {
	return m.isResponse() && m.Result != nil && !m.Result.IsError
}

// isSuccessfulBatch reports whether data is a JSON-RPC batch with at least one successful result.
func isSuccessfulBatch(data []byte) bool {
	var batch []serverMessage
	_ = json.Unmarshal(data, &batch) // anything but an array leaves batch empty
	return slices.ContainsFunc(batch, func(m serverMessage) bool { return m.isSuccess() })
}

// A responseInspection is what the body of a response says about its request.
type responseInspection struct {
	challenge http.Header // nil if the body has none
	// mayHaveSucceeded is true for a successful result, and for a body that was not parsed.
	mayHaveSucceeded bool
}

// getChallenge returns a header with the message's challenge as WWW-Authenticate, or nil.
// A successful result is never a challenge: its tool has run, and must not run again.
func (m *serverMessage) getChallenge() http.Header {
	candidates := []challengeMeta{m.Error.Data.Meta, m.Error.Data.challengeMeta, m.Error.Meta}
	if m.Result != nil && m.Result.IsError {
		candidates = append(candidates, m.Result.Meta)
	}
	header := http.Header{}
	for _, candidate := range candidates {
		values := make([]string, 1)
		if err := json.Unmarshal(candidate.Challenge, &values[0]); err != nil {
			_ = json.Unmarshal(candidate.Challenge, &values) // any other type has no challenge
		}
		for _, value := range values {
			value = strings.TrimSpace(value)
			// Some servers enclose the whole value in single quotes.
			if unquoted, ok := strings.CutPrefix(value, "'"); ok {
				value = strings.TrimSuffix(unquoted, "'")
			}
			if value != "" {
				header.Add("WWW-Authenticate", value)
			}
		}
	}
	if len(header) == 0 {
		return nil
	}
	return header
}

// inspectBody looks for the JSON-RPC response in the body of resp. It replaces resp.Body
// with the decoded bytes that the agent has not received yet.
func (rc *requestContext) inspectBody(resp *http.Response, outgoing upstreamRequest) responseInspection {
	if outgoing.method != http.MethodPost || outgoing.isStream || resp.StatusCode >= http.StatusInternalServerError {
		return responseInspection{}
	}
	contentcoding.DecodeResponse(resp)
	defer rc.addUpstreamDuration(time.Now())
	if isEventStream(resp.Header) {
		if !isSuccessStatus(resp.StatusCode) {
			return responseInspection{}
		}
		return rc.inspectStream(resp, outgoing)
	}
	if resp.ContentLength > maxInspectedBytes {
		return responseInspection{mayHaveSucceeded: true}
	}
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxInspectedBytes+1))
	unreadBody(resp, data, err)
	switch {
	case err != nil:
		return responseInspection{}
	case len(data) > maxInspectedBytes:
		return responseInspection{mayHaveSucceeded: true}
	case resp.Header["Www-Authenticate"] == nil && !bytes.Contains(data, []byte("www_authenticate")):
		return responseInspection{mayHaveSucceeded: true} // without any challenge, the response needs no parsing
	}
	message := parseServerMessage(data)
	return responseInspection{challenge: message.getChallenge(), mayHaveSucceeded: message.isSuccess() || isSuccessfulBatch(data)}
}

// inspectStream reads events up to the JSON-RPC response, and forwards the
// messages before it as they arrive.
func (rc *requestContext) inspectStream(resp *http.Response, outgoing upstreamRequest) responseInspection {
	// The stub server's response to initialize needs a header of its own, for its session id.
	isInitialize := outgoing.isInternal || outgoing.sessionID == "" && outgoing.body.size <= chunkSize && rc.getMessage().Method == methodInitialize
	prefix := &streamPrefix{rc: rc, header: resp.Header}
	if !isInitialize {
		timer := time.AfterFunc(firstMessageTimeout, prefix.startStream)
		defer timer.Stop()
	}
	events := &eventReader{source: resp.Body, maxEventBytes: maxInspectedBytes}
	for {
		event, err := events.readEvent()
		if errors.Is(err, io.EOF) { // some SDKs accept a last event that has no blank line
			event, events.buffer = events.buffer, nil
		}
		data := getEventData(event)
		message := parseServerMessage(data)
		isSuccess := message.isSuccess() || isSuccessfulBatch(data)
		isLast := err != nil || isSuccess || message.isResponse()
		isOverLimit := errors.Is(err, errEventTooLarge)
		if !isLast {
			isOverLimit = !prefix.addEvent(event)
		}
		if isLast || isOverLimit {
			unreadBody(resp, append(append(prefix.detachBuffer(), event...), events.buffer...), events.err)
			return responseInspection{challenge: message.getChallenge(), mayHaveSucceeded: isSuccess || isOverLimit}
		}
		// The server may wait for the response to its request, so that is never delayed.
		if message.Method != "" && !outgoing.isInternal && (message.ID != nil || !isInitialize) {
			prefix.startStream()
		}
	}
}

// unreadBody makes resp.Body return data, and then err or else the rest of the body.
func unreadBody(resp *http.Response, data []byte, err error) {
	var rest io.Reader = resp.Body
	if err != nil {
		rest = errorReader{err}
	}
	resp.Body = readCloser{io.MultiReader(bytes.NewReader(data), rest), resp.Body}
}

type readCloser struct {
	io.Reader
	io.Closer
}

type errorReader struct{ err error }

func (r errorReader) Read([]byte) (int, error) { return 0, r.err }
