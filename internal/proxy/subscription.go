package proxy

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/mcpsidecar/mcp-sidecar/grantbroker"
	"github.com/mcpsidecar/mcp-sidecar/internal/contentcoding"
)

// A subscription is one request of a notificationStream to the upstream.
type subscription struct {
	ctx     context.Context
	cancel  context.CancelFunc
	watcher poller // calls cancel when the stream's baseline is outdated
	resp    *http.Response
	call    *grantbroker.Call
}

func (s *notificationStream) newSubscription(ctx context.Context) *subscription {
	sub, baseline, isResumption := new(subscription), s.baseline, s.isResumption()
	sub.ctx, sub.cancel = context.WithCancel(ctx)
	sub.watcher.start(streamPollInterval, func() bool {
		// A call may be waiting on a resumed stream, so only a disconnect ends that.
		isOutdated := !isResumption && (s.wasStubbed(baseline) || s.hasConsentChanged(ctx, baseline))
		if isOutdated {
			sub.cancel()
		}
		return !isOutdated
	})
	return sub
}

func (sub *subscription) close() {
	sub.watcher.stop()
	sub.cancel()
	if sub.resp != nil {
		sub.resp.Body.Close()
	}
}

func (sub *subscription) isStream() bool {
	return sub.resp.StatusCode == http.StatusOK && isEventStream(sub.resp.Header)
}

// isResumption reports whether the request continues a stream of the upstream's.
func (rc *requestContext) isResumption() bool {
	return rc.request.Method == http.MethodGet && rc.request.Header.Get(lastEventIDHeader) != ""
}

func (s *notificationStream) sendSubscription(sub *subscription) (err error) {
	outgoing := upstreamRequest{method: s.request.Method, body: &s.body, isStream: true}
	if !s.isListen() {
		outgoing.body = newSmallBody(nil)
	}
	if err := s.loadSession(sub.ctx); err != nil {
		return err
	}
	sub.resp, sub.call, err = s.callInSession(sub.ctx, outgoing) //nolint:bodyclose // sub.close does
	if err != nil {
		return err
	}
	// A server answers 409 until it notices that the session's previous stream has closed.
	status := sub.resp.StatusCode
	if isFaultStatus(status) && !s.isResumption() || status == http.StatusConflict && s.isStarted {
		return newStatusError(status, "the request for a stream")
	}
	return nil
}

// openStream makes the first subscription, whose response the agent gets if it can use it.
func (s *notificationStream) openStream(ctx context.Context, err error) (streamState, error) {
	if s.isResumption() && s.session.isStub && !s.getOrCreateBridge().isOpen() {
		s.dropLastEventID() // it is from another upstream session
	}
	defer s.dropLastEventID()
	if err == nil {
		s.readConsent(ctx)
	}
	if err == nil && !s.isResumption() && s.wasStubbed(s.baseline) {
		err = newBridgeError("a handshake or a list has just failed")
	}
	sub := s.newSubscription(ctx)
	defer sub.close()
	if err == nil {
		timer := time.AfterFunc(s.route.HandshakeTimeout(), sub.cancel)
		err = s.sendSubscription(sub)
		timer.Stop()
	}
	switch {
	case s.request.Context().Err() != nil:
		return stateEnded, errAbandoned
	case err != nil:
		return s.startAfterError(grantbroker.AsError(err))
	case !sub.isStream() && (!s.session.isStub || s.isResumption()):
		s.relayResponse(sub.resp, sub.call)
		return stateEnded, nil
	case !s.session.isStub:
		contentcoding.DecodeResponse(sub.resp)
		s.copyResponseHeader(sub.resp.Header, sub.call.GetConsentID())
		s.writer.Header().Del("Content-Length")
		s.writer.WriteHeader(http.StatusOK)
	default:
		s.writeStreamHeader()
		s.announceListChanges() // the user may have connected since the client's last list
	}
	s.isStarted = true
	s.countRequest(outcomeForwarded)
	return s.relaySubscription(sub), nil
}

// startAfterError starts a stream that has no subscription: some clients close permanently when a GET is rejected.
func (s *notificationStream) startAfterError(cause *grantbroker.Error) (streamState, error) {
	needsConsent := cause.Reason == grantbroker.ConsentRequired
	if isAgentError(cause) || s.isResumption() && !needsConsent {
		return stateEnded, cause
	}
	s.reportFailure(s.newFailure(cause))
	s.writeStreamHeader()
	s.writeEvent([]byte(heartbeatEvent))
	s.isStarted, s.isListStale, s.hasOwnFault = true, !needsConsent, isUserFault(cause)
	return getStateAfterError(cause), nil
}

func getStateAfterError(err error) streamState {
	if grantbroker.AsError(err).Reason == grantbroker.ConsentRequired {
		return stateIdle
	}
	return stateFaulted
}

func (s *notificationStream) dropLastEventID() { s.request.Header.Del(lastEventIDHeader) }

// resubscribe has no timeout, since some servers send no header before their first event.
func (s *notificationStream) resubscribe(ctx context.Context) streamState {
	// A server that does not check tokens on a stream would resume the disconnected account's events.
	if s.hadConsent && s.baseline.consentID == "" && s.session.id != "" && !s.session.isStub {
		return stateIdle
	}
	sub := s.newSubscription(ctx)
	defer sub.close()
	if err := s.sendSubscription(sub); err != nil {
		state := getStateAfterError(err)
		if state == stateFaulted {
			s.recordFault(err)
		}
		return state
	}
	return s.relaySubscription(sub)
}

// relaySubscription relays the upstream's events, if it has offered a stream, until that ends.
func (s *notificationStream) relaySubscription(sub *subscription) streamState {
	if !sub.isStream() {
		// A list that keeps failing, although the probe succeeds, must not be announced at once each time.
		if !s.wasStubbedSince(s.baseline.clientKey, time.Now().Add(-2*maxStreamProbeDelay)) {
			s.failureCount = 0
		}
		return stateIdle
	}
	// The end of an upstream's subscriptions/listen is not the end of the agent's stream.
	isUpstreamListen, hasEmptyFilter := sub.resp.Request.Method == http.MethodPost, false
	contentcoding.DecodeResponse(sub.resp)
	if isUpstreamListen {
		filterEvents(sub.resp, func(event []byte, message *serverMessage) []byte {
			if message.Method == methodAcknowledged {
				hasEmptyFilter = message.Params.Notifications.isEmpty()
				return s.takeAcknowledgement() // only copyStream may write now
			}
			if message.Method == "notifications/cancelled" || message.isResponse() {
				return nil
			}
			return event
		})
	}
	startedAt := time.Now()
	isBetweenEvents, err := s.copyStream(sub.resp.Body, sub.call)
	if time.Since(startedAt) > maxStreamProbeDelay {
		s.failureCount = 0
	}
	isInterrupted := errors.Is(err, errDisconnected) || sub.ctx.Err() != nil
	switch {
	case err == nil && !isUpstreamListen:
		return stateEnded
	case !isBetweenEvents || s.isResumption() && !isInterrupted:
		panic(http.ErrAbortHandler) // only the client can resume the stream
	case hasEmptyFilter && !isInterrupted:
		return stateIdle
	}
	s.isListStale = true
	return stateFaulted
}
