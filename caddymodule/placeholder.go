package caddymodule

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/mcpsidecar/mcp-sidecar/internal/secretfile"
)

// A placeholderPolicy says what braces mean in the values of a setting. A placeholder
// that the policy neither expands nor passes through is an error.
type placeholderPolicy struct {
	// expands enables {env.NAME} and {file.PATH}.
	expands bool
	// allowsWords takes {word} as text, unless it is one of knownPlaceholders.
	allowsWords bool
	// isSecret keeps the value out of errors. With allowsWords, it also takes a{b.c}d as text.
	isSecret bool
	// passthrough is a placeholder that the setting's consumer replaces.
	passthrough string
}

var (
	// literalPolicy is for names, keywords and paths. An expanded path could be a secret
	// that was meant as the file's content, and errors show paths.
	literalPolicy = placeholderPolicy{}
	expandPolicy  = placeholderPolicy{expands: true}
	// clientSecretPolicy allows words, since an issuer can generate a secret with braces in it.
	clientSecretPolicy = placeholderPolicy{expands: true, allowsWords: true, isSecret: true}
	// headerValuePolicy does not: {user} or ${KEY} would be sent as text, and fail only at the gateway.
	headerValuePolicy = placeholderPolicy{expands: true, isSecret: true}
)

var (
	// placeholderPattern matches no JSON object. Its groups are an escape, the name, and
	// the namespace with which the name begins.
	placeholderPattern = regexp.MustCompile(`(\\?)\{ *(([$%?]?[A-Za-z_][\w?-]*)(?:[.:\[][^{}"]*?)?) *\\?\}`)

	// knownPlaceholders are the namespaces and shorthands of Caddy, and the sidecar's own.
	knownPlaceholders = strings.Fields(`env file system time http header cookie labels path query re vars rp resp err file_match args block blocks
		host hostport port method uri %uri %path dir %query ?query remote remote_host remote_port scheme uuid client_ip upstream_hostport
		orig_method orig_uri orig_path orig_dir orig_file orig_query orig_?query tls_cipher tls_version tls_client_fingerprint tls_client_issuer
		tls_client_serial tls_client_subject tls_client_certificate_pem tls_client_certificate_der_base64 return_url`)

	wordEndPattern, wordStartPattern = regexp.MustCompile(`[[:alnum:]]$`), regexp.MustCompile(`^[[:alnum:]]`)
)

// A template is a parsed value: literal text, variables and files in sequence.
type template []templatePart

type templatePart struct {
	namespace string // "env", "file", or "" for literal text
	text      string // the variable's name, the file's path, or the text
}

func hasPlaceholder(s string) bool {
	return strings.Contains(s, "{env.") || strings.Contains(s, "{file.")
}

// parseTemplate reads no variable and no file, so its errors are the same on every machine.
func (p placeholderPolicy) parseTemplate(value string) (template, error) {
	var parts template
	end := 0
	for _, match := range placeholderPattern.FindAllStringSubmatchIndex(value, -1) {
		isEscaped, name, namespace := match[3] > match[2], value[match[4]:match[5]], value[match[6]:match[7]]
		isInsideWord := wordEndPattern.MatchString(value[:match[0]]) && wordStartPattern.MatchString(value[match[1]:])
		if !p.isPlaceholder(name, namespace, isInsideWord) {
			continue
		}
		if hasPlaceholder(value[end:match[0]]) {
			return nil, errUnclosedPlaceholder
		}
		parts = append(parts, templatePart{text: value[end:match[0]]})
		end = match[1]
		argument, hasArgument := strings.CutPrefix(name, namespace+".")
		switch {
		case isEscaped, name == p.passthrough:
			parts = append(parts, templatePart{text: "{" + name + "}"})
		case p.expands && hasArgument && argument != "" && (namespace == "env" || namespace == "file"):
			parts = append(parts, templatePart{namespace, argument})
		default:
			return nil, p.newPlaceholderError(name, namespace)
		}
	}
	if hasPlaceholder(value[end:]) {
		return nil, errUnclosedPlaceholder
	}
	return append(parts, templatePart{text: value[end:]}), nil
}

var errUnclosedPlaceholder = errors.New("an {env.NAME} or {file.PATH} placeholder is not closed, or contains another")

func (p placeholderPolicy) isPlaceholder(name, namespace string, isInsideWord bool) bool {
	switch {
	case !p.allowsWords, slices.Contains(knownPlaceholders, namespace):
		return true
	case p.isSecret && isInsideWord:
		return false
	}
	return strings.HasPrefix(name, namespace+".") || strings.HasPrefix(name, "$")
}

func (p placeholderPolicy) newPlaceholderError(name, namespace string) error {
	subject := "the placeholder {" + name + "}"
	if p.isSecret && !slices.Contains(knownPlaceholders, namespace) {
		subject = "a placeholder in the value" // which may be part of a literal secret
	}
	supported := "only {env.NAME} and {file.PATH} are"
	if !p.expands {
		supported = "this argument takes literal text, or {$NAME} in a Caddyfile"
	}
	return fmt.Errorf(`%s is not expanded: %s; for a literal brace write \{`, subject, supported)
}

// expandValue reads the template's variables and files. Their content is never parsed.
func (t template) expandValue() (string, error) {
	var value strings.Builder
	for _, part := range t {
		text, err := part.readText()
		if err != nil {
			return "", err
		}
		value.WriteString(text)
	}
	return value.String(), nil
}

func (p templatePart) readText() (string, error) {
	switch p.namespace {
	case "env":
		text := strings.TrimSpace(os.Getenv(p.text))
		if text == "" {
			return "", fmt.Errorf("{env.%s} is unset or empty", p.text)
		}
		return text, nil
	case "file":
		return secretfile.Read(p.text)
	}
	return p.text, nil
}

// parseValue reports a placeholder that policy rejects, and then returns nil.
func (v validator) parseValue(settingName, value string, policy placeholderPolicy) template {
	parsed, err := policy.parseTemplate(value)
	if err != nil {
		v.addArgumentProblem(settingName, value, err.Error())
	}
	return parsed
}

// expandValue returns value with its placeholders replaced, or unchanged after a problem.
func (v validator) expandValue(settingName, value string, policy placeholderPolicy) string {
	parsed := v.parseValue(settingName, value, policy)
	if parsed == nil {
		return value
	}
	expanded, err := parsed.expandValue()
	if err != nil {
		v.addEnvironmentProblem(settingName, err)
		return value
	}
	return expanded
}

// newSecretSource returns a function that expands value on each call. It calls that once,
// to report a missing variable or file, and a result that the optional validate rejects.
func (v validator) newSecretSource(settingName, value string, policy placeholderPolicy, validate func(string) error) func() (string, error) {
	parsed := v.parseValue(settingName, value, policy)
	if parsed == nil {
		return parsed.expandValue
	}
	expanded, err := parsed.expandValue()
	if err == nil && validate != nil {
		err = validate(expanded)
	}
	switch {
	case err == nil:
	case hasPlaceholder(value):
		v.addEnvironmentProblem(settingName, err)
	default:
		v.addArgumentProblem(settingName, value, err.Error())
	}
	return parsed.expandValue
}
