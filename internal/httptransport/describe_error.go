package httptransport

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"
)

// DescribeTransportError returns why a request that failed with err has no response, as a
// predicate whose subject is the server.
func DescribeTransportError(err error) string {
	// net/http has no sentinel for oversized headers, in either HTTP version.
	text := err.Error()
	if strings.Contains(text, "response headers exceeded") || strings.Contains(text, "response header list larger") {
		return "sent headers over the limit of 64 KiB"
	}
	return cmp.Or(DescribeTLSError(err), "did not answer")
}

// A clientCertificateError is a failure on a new connection whose server asked for a
// client certificate. In TLS 1.3 the server verifies the certificate after the client
// has finished its handshake, so a reset can arrive before the alert.
type clientCertificateError struct {
	certificate *tls.Certificate // nil if none was presented
	cause       error
}

func (e *clientCertificateError) Error() string { return e.cause.Error() }
func (e *clientCertificateError) Unwrap() error { return e.cause }

// wrapClientCertificateError returns err unchanged unless a rejected certificate can cause it.
func wrapClientCertificateError(err error, certificate *tls.Certificate) error {
	if getAlert(err) == "" && !isConnectionLost(err) && !errors.Is(err, errRepeatedGoAway) {
		return err
	}
	return &clientCertificateError{certificate, err}
}

func (e *clientCertificateError) describeCause() string {
	evidence := "it asked for a client certificate and then closed the connection"
	if alert := getAlert(e.cause); alert != "" {
		evidence = "TLS alert: " + alert
	}
	switch {
	case e.certificate == nil:
		return fmt.Sprintf("refused a connection without a client certificate (%s); set `client_cert`, which is presented to the upstream and to a configured `issuer`", evidence)
	case e.certificate.Leaf != nil && time.Now().After(e.certificate.Leaf.NotAfter):
		return fmt.Sprintf("rejected the client certificate, which expired at %s (%s); renew the files of `client_cert`", e.certificate.Leaf.NotAfter.Format(time.RFC3339), evidence)
	}
	return fmt.Sprintf("rejected the client certificate (%s); check that it trusts the authority that signed `client_cert`", evidence)
}

// getAlert returns the name of the TLS alert that the server sent, or "".
func getAlert(err error) string {
	opError, ok := errors.AsType[*net.OpError](err)
	if !ok || opError.Op != "remote error" {
		return ""
	}
	return strings.TrimPrefix(opError.Err.Error(), "tls: ")
}

// IsCertificateRejected reports whether the server answered a client certificate, or its
// absence, with an alert. The server has then read no request.
func IsCertificateRejected(err error) bool {
	_, requested := errors.AsType[*clientCertificateError](err)
	return requested && strings.Contains(getAlert(err), "certificate")
}

// DescribeTLSError returns the TLS cause of err and the setting that corrects it, as a
// predicate whose subject is the server. It returns "" if err has no TLS cause.
func DescribeTLSError(err error) string {
	if opError, ok := errors.AsType[*net.OpError](err); ok && opError.Op == "proxyconnect" {
		cause := DescribeTLSError(opError.Err)
		if cause == "" {
			return ""
		}
		return "is behind an HTTPS proxy that " + cause
	}
	if certificateError, ok := errors.AsType[*clientCertificateError](err); ok {
		return certificateError.describeCause()
	}
	if verificationError, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return describeVerificationError(verificationError.Err)
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return "does not speak TLS; check the URL's scheme and port"
	}
	if alert := getAlert(err); alert != "" {
		return "ended the connection with the TLS alert: " + alert
	}
	return ""
}

func describeVerificationError(err error) string {
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return "presented a TLS certificate signed by an unknown authority; add that authority with `ca_file`"
	}
	if mismatch, ok := errors.AsType[x509.HostnameError](err); ok {
		return fmt.Sprintf("presented a TLS certificate that is valid for %.200q, not for %.200q (hostname mismatch); use a host name that it lists",
			strings.Join(mismatch.Certificate.DNSNames, " "), mismatch.Host)
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return fmt.Sprintf("presented a TLS certificate that has expired or is not yet valid (%s)", invalid.Detail)
	}
	return fmt.Sprintf("presented a TLS certificate that failed verification (%.200q); check `ca_file`", err.Error())
}
