package caddymodule

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/caddyserver/caddy/v2"
)

// closedNetwork is a network whose listeners accept no connection.
const closedNetwork = "closed"

func init() {
	caddy.RegisterNetwork(closedNetwork, func(context.Context, string, string, string, uint, net.ListenConfig) (any, error) {
		return &closedListener{done: make(chan struct{})}, nil
	})
}

// ProtectAdmin moves the default address of Caddy's admin API from loopback, which
// a pod shares with its agent, to a socket that only this user can open. If there is no
// private directory for it, the admin API is disabled. An `admin` option or CADDY_ADMIN takes precedence.
//
// Adapting a Caddyfile that has an mcp_sidecar block calls it. A build that is
// configured by JSON should call it from main.
func ProtectAdmin() { protectAdmin() }

var protectAdmin = sync.OnceFunc(func() {
	if os.Getenv("CADDY_ADMIN") != "" {
		return
	}
	const maxSocketPathBytes = 103
	directory := filepath.Join(os.TempDir(), fmt.Sprintf("mcp-sidecar-%d", os.Getuid()))
	socket := filepath.Join(directory, "admin.sock")
	isUsable := len(socket) <= maxSocketPathBytes && ensurePrivateDirectory(directory)
	if isUsable {
		caddy.DefaultAdminListen = "unix/" + socket
	} else {
		caddy.DefaultAdminListen = closedNetwork + "/localhost:0"
	}
})

// ensurePrivateDirectory creates directory if necessary, and reports whether only this user can access it.
func ensurePrivateDirectory(directory string) bool {
	_ = os.Mkdir(directory, 0o700) // it may already exist
	info, err := os.Lstat(directory)
	return err == nil && info.IsDir() && info.Mode().Perm() == 0o700 && isOwnedByCurrentUser(info)
}

type closedListener struct {
	once sync.Once
	done chan struct{}
}

func (l *closedListener) Accept() (net.Conn, error) {
	<-l.done
	return nil, net.ErrClosed
}

func (l *closedListener) Close() error {
	l.once.Do(func() { close(l.done) })
	return nil
}

func (*closedListener) Addr() net.Addr { return &net.UnixAddr{Net: closedNetwork} }
