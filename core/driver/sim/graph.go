package sim

import (
	"errors"
	"slices"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

// BeginCapture implements drivertest.User.
func (u User) BeginCapture(handle driver.Stream) error {
	return u.onStream("BeginCapture", handle, func(s *stream) error {
		if s.capturing != nil || s == s.context.legacy {
			return u.d.m.report(BadArgument, "%v cannot begin a capture", s)
		}
		c := &capture{id: u.d.m.newID()}
		c.enlist(s)
		s.context.captures = append(s.context.captures, c)
		return nil
	})
}

// Invalidate does to the stream's capture what a call of the program's own that it rules out would.
func (u User) Invalidate(handle driver.Stream) error {
	return u.onStream("Invalidate", handle, func(s *stream) error {
		if s.capturing == nil {
			return errNotCapturing
		}
		s.capturing.invalidated = true
		return nil
	})
}

// EndCapture implements drivertest.User.
func (u User) EndCapture(handle driver.Stream) (drivertest.Graph, error) {
	m := u.d.m
	g := &graph{user: u}
	err := u.onStream("EndCapture", handle, func(s *stream) (err error) {
		if s.capturing == nil || s.capturing.lane != 0 {
			return m.report(BadArgument, "%v did not begin a capture", s)
		}
		c := s.capturing.capture
		switch err = m.health(s.context); {
		case err != nil:
		case c.invalidated:
			err = errors.New("the capture was invalidated")
		case !c.joined():
			err = m.breakCapture(c, "work on another stream was never joined to it")
		}
		c.ended = true
		for _, member := range c.streams {
			member.capturing = nil
		}
		s.context.captures = slices.DeleteFunc(s.context.captures, func(other *capture) bool { return other == c })
		g.capture = c
		if err != nil {
			g.end()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return g, nil
}

type graph struct {
	user       User
	capture    *capture
	lastLaunch clock
	destroyed  bool
}

// Launch queues the nodes afresh, so their addresses and their order are checked as they are now.
// Branches run on streams of their own.
func (g *graph) Launch(handle driver.Stream) error {
	m := g.user.d.m
	return g.user.onStream("Graph.Launch", handle, func(s *stream) error {
		if g.destroyed {
			return m.report(BadHandle, "the graph of capture %d", g.capture.id)
		}
		if err := m.notCapturing(s); err != nil {
			return err
		}
		if err := m.prepare(s); err != nil {
			return err
		}
		m.wait(s, g.lastLaunch)
		lanes := []*stream{s}
		for range g.capture.streams[1:] {
			lane := m.newStream(s.context)
			m.wait(lane, s.now())
			lanes = append(lanes, lane)
		}
		err := g.submitNodes(lanes)
		for _, lane := range lanes[1:] {
			m.wait(s, lane.now())
			lane.retire()
		}
		g.lastLaunch = s.now()
		return err
	})
}

func (g *graph) submitNodes(lanes []*stream) error {
	m := g.user.d.m
	ends := make([]clock, len(g.capture.nodes))
	for i, n := range g.capture.nodes {
		lane := lanes[n.lane]
		for _, earlier := range n.after {
			m.wait(lane, ends[earlier])
		}
		if err := m.submit(lane, n.work); err != nil {
			return err
		}
		ends[i] = lane.now()
	}
	return nil
}

func (g *graph) Destroy() error {
	m := g.user.d.m
	return m.do("Graph.Destroy", func() error {
		if g.destroyed {
			return m.report(BadHandle, "the graph of capture %d", g.capture.id)
		}
		g.end()
		return nil
	})
}

// end has the graph's destructors run some time after its last launch.
func (g *graph) end() {
	m := g.user.d.m
	g.destroyed = true
	s := m.newStream(g.user.d.context)
	m.wait(s, g.lastLaunch)
	for _, done := range g.capture.onEnd {
		m.push(s, operation{after: s.now(), host: done, destructor: true})
	}
	s.retire()
}
