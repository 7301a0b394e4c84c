package sim

import (
	"bytes"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// poison fills new pages, so that nothing can count on zeros.
const poison = 0xDB

// stripBytes is how much of a page is poisoned at a time. Most of a page is never touched, and to
// fill it whole would take most of a test's time.
const stripBytes = 4 << 10

// storage is physical memory: a page, or a whole or pinned allocation.
type storage struct {
	bytes   uint64
	data    []byte // outside Go's heap; a page has none until it is touched
	touched []bool // for each strip of a page
	pinned  bool
	whole   bool
	ordinal int
	refs    int // a page's handle and its mappings
	// history holds the accesses that later ones may yet race with.
	history []access
}

func (st *storage) allocate() (err error) {
	st.data, err = unix.Mmap(-1, 0, int(st.bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return os.NewSyscallError("mmap", err)
}

func (st *storage) free() error {
	data := st.data
	if st.data = nil; data == nil {
		return nil
	}
	return unix.Munmap(data)
}

// touch gives a page contents, as far as s covers it.
func (st *storage) touch(s span) {
	if st.data == nil {
		if err := st.allocate(); err != nil {
			panic(err) // queued work has nobody to tell
		}
		st.touched = make([]bool, st.bytes/stripBytes+1)
	}
	for i := s.addr / stripBytes; i*stripBytes < s.end(); i++ {
		if !st.touched[i] {
			st.touched[i] = true
			repeat(st.data[i*stripBytes:min((i+1)*stripBytes, st.bytes)], []byte{poison})
		}
	}
}

// piece is the part of a range that lies in one region.
type piece struct {
	span   // offsets in the region
	region *region
}

func (p piece) view() []byte {
	st := p.region.storage
	if !st.pinned || st.data == nil { // work that is at fault may run after its memory was freed
		st.touch(p.span)
	}
	return st.data[p.addr:p.end()]
}

// pieces is a range of addresses, translated.
type pieces []piece

// translate fails unless the span lies in mapped pages, or in a single whole or pinned allocation.
func (m *Machine) translate(s span) (pieces, error) {
	var found pieces
	for rest, i := s, m.search(s.addr); rest.bytes > 0; i++ {
		if i == len(m.regions) || m.regions[i].addr > rest.addr {
			return nil, m.report(Unmapped, "%#x, among %v", rest.addr, s)
		}
		r := m.regions[i]
		if (r.storage.pinned || r.storage.whole) && !r.contains(s) {
			return nil, m.report(Unmapped, "%v run past the allocation of %v", s, r.span)
		}
		taken := min(rest.bytes, r.end()-rest.addr)
		found = append(found, piece{span{rest.addr - r.addr, taken}, r})
		rest = span{rest.addr + taken, rest.bytes - taken}
	}
	return found, nil
}

func (ps pieces) overlap(others pieces) bool {
	return slices.ContainsFunc(ps, func(p piece) bool {
		return slices.ContainsFunc(others, func(o piece) bool {
			return p.region.storage == o.region.storage && p.overlaps(o.span)
		})
	})
}

// load returns the contents in one slice, which is the memory itself if it lies in one piece.
func (ps pieces) load() []byte {
	if len(ps) == 1 {
		return ps[0].view()
	}
	views := make([][]byte, len(ps))
	for i, p := range ps {
		views[i] = p.view()
	}
	return bytes.Join(views, nil)
}

func (ps pieces) store(data []byte) {
	for _, p := range ps {
		data = data[copy(p.view(), data):]
	}
}
