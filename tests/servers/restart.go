package servers

import (
	"net"
	"net/http/httptest"
)

// Restart listens again on the address of a server that was closed.
func (s *Server) Restart() error {
	listener, err := net.Listen("tcp", s.Listener.Addr().String())
	if err != nil {
		return err
	}
	restarted := httptest.NewUnstartedServer(s.Config.Handler)
	restarted.Listener.Close()
	restarted.Listener = listener
	s.mu.Lock()
	defer s.mu.Unlock()
	s.restarted = restarted
	restarted.Start()
	return nil
}
