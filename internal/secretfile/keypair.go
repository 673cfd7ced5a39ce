package secretfile

import (
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
)

// ReadKeyPair reads a PEM certificate chain and its private key. The two paths may be equal.
func ReadKeyPair(certificateFile, keyFile string) (*tls.Certificate, error) {
	chain, err := readPEM(certificateFile)
	if err != nil {
		return nil, err
	}
	key, err := readPEM(keyFile)
	if err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair([]byte(chain), []byte(key))
	if err != nil && isEncryptedKey(key) {
		return nil, fmt.Errorf("the private key in %s is encrypted, and must be decrypted: use `openssl pkey -in <file> -out <new file>`", keyFile)
	}
	if err != nil {
		return nil, fmt.Errorf("%s and %s are not a certificate and its private key: %w", certificateFile, keyFile, err)
	}
	// X509KeyPair ignores the incomplete block at the end of a partially written chain.
	if strings.Count(chain, "-----BEGIN CERTIFICATE-----") != len(certificate.Certificate) {
		return nil, fmt.Errorf("%s contains an incomplete certificate", certificateFile)
	}
	return &certificate, nil
}

// ReloadKeyPair is ReadKeyPair, but returns previous if the chain is unchanged, so that a transport
// keeps its connections.
func ReloadKeyPair(certificateFile, keyFile string, previous *tls.Certificate) (*tls.Certificate, error) {
	certificate, err := ReadKeyPair(certificateFile, keyFile)
	if err == nil && previous != nil && slices.EqualFunc(previous.Certificate, certificate.Certificate, slices.Equal) {
		return previous, nil
	}
	return certificate, err
}

// readPEM also removes the byte-order marks inside a concatenation of files. A PEM block
// is recognized only at the start of a line.
func readPEM(path string) (string, error) {
	text, err := Read(path)
	return strings.ReplaceAll(text, "\ufeff", "\n"), err
}

// isEncryptedKey recognizes PKCS #8 encryption and the older header of RFC 1421.
func isEncryptedKey(keyPEM string) bool {
	return strings.Contains(keyPEM, "-----BEGIN ENCRYPTED PRIVATE KEY-----") || strings.Contains(keyPEM, "Proc-Type: 4,ENCRYPTED")
}
