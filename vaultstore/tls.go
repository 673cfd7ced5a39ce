package vaultstore

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"strconv"

	"github.com/hashicorp/vault/api"

	"github.com/mcpsidecar/mcp-sidecar/internal/httptransport"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

// skipsVerification reports whether VAULT_SKIP_VERIFY applies. CAFile takes precedence over it.
func (c Config) skipsVerification() bool {
	isSet, _ := strconv.ParseBool(os.Getenv(api.EnvVaultSkipVerify)) // Vault's client rejects an invalid value
	return isSet && c.CAFile == ""
}

// newTransport returns a transport like base that reads the CA file and the client certificate again
// when they change. reportError receives the errors of those reads.
func newTransport(base *http.Transport, caFile string, reportError func(error)) (http.RoundTripper, error) {
	getRoots := func() *x509.CertPool { return base.TLSClientConfig.RootCAs }
	if path := cmp.Or(caFile, os.Getenv(api.EnvVaultCACert)); path != "" {
		roots := secretfile.NewCache(func(previous *x509.CertPool) (*x509.CertPool, error) { return loadRoots(path, previous) }, reportError)
		if _, err := roots.Get(); err != nil {
			return nil, fmt.Errorf("ca_file: %w", err)
		}
		getRoots = func() *x509.CertPool {
			pool, _ := roots.Get() // it cannot fail after one success
			return pool
		}
	}
	var getCertificate func() (*tls.Certificate, error)
	if path := os.Getenv(api.EnvVaultClientCert); path != "" {
		getCertificate = secretfile.NewCache(func(previous *tls.Certificate) (*tls.Certificate, error) {
			return secretfile.ReloadKeyPair(path, os.Getenv(api.EnvVaultClientKey), previous)
		}, reportError).Get
	}
	return httptransport.NewStore(base, getRoots, getCertificate), nil
}

// loadRoots returns previous if the certificates are unchanged, so that the transport keeps its connections.
func loadRoots(path string, previous *x509.CertPool) (*x509.CertPool, error) {
	pem, err := secretfile.Read(path)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	hasCertificate := roots.AppendCertsFromPEM([]byte(pem))
	if !hasCertificate {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	if roots.Equal(previous) {
		return previous, nil
	}
	return roots, nil
}
