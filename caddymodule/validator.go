package caddymodule

import (
	"crypto/x509"
	"fmt"
	"net/url"

	"golang.org/x/net/http/httpguts"

	"github.com/mcpsidecar/mcp-sidecar/internal/dialguard"
	"github.com/mcpsidecar/mcp-sidecar/internal/oauth"
	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
	"github.com/mcpsidecar/mcp-sidecar/internal/validation"
)

// A validator checks and expands the settings of one block, and collects their problems.
type validator struct{ validation.Collector }

// withBlock returns the validator for the block name, which shares v's list of problems.
func (v validator) withBlock(name string) validator { return validator{v.ForBlock(name)} }

// addEnvironmentProblem reports a file or variable, which adapting a Caddyfile does not require.
func (v validator) addEnvironmentProblem(settingName string, err error) {
	v.Add(validation.Problem{Setting: settingName, Fix: err.Error(), Environmental: true})
}

// addArgumentProblem reports the occurrence of a setting that has argument.
func (v validator) addArgumentProblem(settingName, argument, fix string) {
	v.Add(validation.Problem{Setting: settingName, Fix: fix, Argument: argument})
}

// validateURL returns value as an http or https URL, or reports it and returns nil.
func (v validator) validateURL(settingName, value string) *url.URL {
	u, err := url.Parse(value)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil {
		v.AddIf(true, settingName, "%s must be an http or https URL with a host and no password", oauth.RedactURL(value))
		return nil
	}
	return u
}

// validateSecureURL also requires https, except on loopback. It is for URLs that carry codes or keys.
func (v validator) validateSecureURL(settingName, value string) *url.URL {
	u := v.validateURL(settingName, value)
	v.AddIf(u != nil && u.Scheme == "http" && !dialguard.IsLoopback(u.Hostname()), settingName, "%s must be https, unless it is on loopback", oauth.RedactURL(value))
	return u
}

func (v validator) validateHeaderName(name string) {
	v.AddIf(name != "" && !httpguts.ValidHeaderFieldName(name), "header", "%q is not a header name", name)
}

// validateFile checks at load time a file that is read on each use. validateContent may be nil.
func (v validator) validateFile(settingName, file string, validateContent func(content string) error) {
	if file == "" {
		return
	}
	content, err := secretfile.Read(file)
	if err == nil && validateContent != nil {
		err = validateContent(content)
	}
	if err != nil {
		v.addEnvironmentProblem(settingName, err)
	}
}

// loadRootCAs returns the system's root CAs and those in file, or nil if file is empty.
func (v validator) loadRootCAs(file string) *x509.CertPool {
	if file == "" {
		return nil
	}
	pem, err := secretfile.Read(file)
	if err != nil {
		v.addEnvironmentProblem("ca_file", err)
		return nil
	}
	pool, err := x509.SystemCertPool()
	if err == nil && !pool.AppendCertsFromPEM([]byte(pem)) {
		err = fmt.Errorf("%s holds no PEM certificate", file)
	}
	if err != nil {
		v.addEnvironmentProblem("ca_file", err)
	}
	return pool
}
