package secretfile

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func generateKeyPair(t *testing.T) (certificatePEM, keyPEM string) {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	certificate, err := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), publicKey, privateKey)
	if err != nil {
		t.Fatal(err)
	}
	key, err := x509.MarshalPKCS8PrivateKey(privateKey)
	if err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})),
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
}

func readCombinedPEM(t *testing.T, content string) error {
	path := filepath.Join(t.TempDir(), "combined.pem")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := ReadKeyPair(path, path)
	return err
}

func TestConcatenatedFilesWithByteOrderMarks(t *testing.T) {
	certificate, key := generateKeyPair(t)
	for name, files := range map[string][]string{
		"certificate first": {certificate, key},
		"key first":         {key, certificate},
		"chain":             {certificate, certificate, key},
		"no final newline":  {strings.TrimSpace(certificate), key},
	} {
		if err := readCombinedPEM(t, "\ufeff"+strings.Join(files, "\ufeff")); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestEncryptedKeyIsReported(t *testing.T) {
	certificate, _ := generateKeyPair(t)
	for name, key := range map[string]*pem.Block{
		"PKCS #8":  {Type: "ENCRYPTED PRIVATE KEY", Bytes: []byte("ciphertext")},
		"RFC 1421": {Type: "RSA PRIVATE KEY", Headers: map[string]string{"Proc-Type": "4,ENCRYPTED"}, Bytes: []byte("ciphertext")},
	} {
		err := readCombinedPEM(t, certificate+string(pem.EncodeToMemory(key)))
		if err == nil || !strings.Contains(err.Error(), "must be decrypted") {
			t.Errorf("%s: error %v, expected one that says to decrypt the key", name, err)
		}
	}
}
