//go:build unix

package caddymodule

import (
	"os"
	"syscall"
)

func isOwnedByCurrentUser(info os.FileInfo) bool {
	return int(info.Sys().(*syscall.Stat_t).Uid) == os.Getuid()
}
