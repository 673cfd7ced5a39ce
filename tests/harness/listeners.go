package harness

import (
	"bufio"
	"fmt"
	"net/netip"
	"os"
	"strings"
)

// countListeners counts the sockets that listen on a loopback address. It returns 0 except on Linux.
func countListeners(address string) (n int) {
	table, err := os.Open("/proc/net/tcp")
	if err != nil {
		return 0
	}
	defer table.Close()
	const listening = " 0A "
	port, rows := fmt.Sprintf(":%04X ", netip.MustParseAddrPort(address).Port()), bufio.NewScanner(table)
	rows.Scan() // the header line
	// Listening sockets precede the connections, which may be many.
	for rows.Scan() && strings.Contains(rows.Text(), listening) {
		if strings.Contains(rows.Text(), port) {
			n++
		}
	}
	return n
}
