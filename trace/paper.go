package trace

import (
	"sync"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/host"
)

// paperBytes is more than any GPU has, and still few enough pages to keep track of.
const paperBytes = 4 << 40

// paper is the host device with memory that exists only as bookkeeping. A pool never touches its
// blocks, so it behaves as on any device, whatever the size of this machine.
type paper struct {
	driver.Device

	mu       sync.Mutex
	reserved uint64
	nextAddr uint64
	wholes   map[uint64]driver.Page
	pages    map[driver.Page]uint64
	lastPage driver.Page
	surveyor *surveyor // nil unless the changes are wanted
}

// newPaper starts its addresses above those of real memory.
func newPaper() *paper {
	return &paper{nextAddr: 1 << 48, pages: map[driver.Page]uint64{}, wholes: map[uint64]driver.Page{}}
}

func (p *paper) replay(limit int, t *Trace, options Options) (result Result, err error) {
	if p.Device, err = host.Open(0); err != nil {
		return Result{}, err
	}
	pool, err := core.OpenDriver(p, core.PoolOptions{Limit: limit})
	if err != nil {
		return Result{}, err
	}
	return replayAndClose(pool, t, options)
}

func (p *paper) Info() driver.Info {
	info := p.Device.Info()
	info.TotalBytes = paperBytes
	return info
}

func (p *paper) FreeBytes() (uint64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return paperBytes - p.reserved, nil
}

func (p *paper) Reserve(bytes, _ uint64) (uint64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nextAddr += bytes
	return p.nextAddr - bytes, nil
}

func (*paper) Unreserve(_, _ uint64) error { return nil }

func (p *paper) CreatePage(bytes uint64) (driver.Page, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if bytes > paperBytes-p.reserved {
		return 0, driver.ErrOutOfMemory
	}
	p.lastPage++
	p.pages[p.lastPage] = bytes
	p.reserved += bytes
	p.surveyor.reserved(p.reserved)
	return p.lastPage, nil
}

func (p *paper) ReleasePage(page driver.Page) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reserved -= p.pages[page]
	delete(p.pages, page)
	p.surveyor.reserved(p.reserved)
	return nil
}

func (p *paper) Map(addr, bytes uint64, page driver.Page) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.surveyor.mapped(addr, bytes, page)
	return nil
}

func (p *paper) Unmap(addr, _ uint64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.surveyor.unmapped(addr)
	return nil
}

func (p *paper) AllocWhole(bytes uint64) (uint64, error) {
	page, err := p.CreatePage(bytes)
	if err != nil {
		return 0, err
	}
	addr, _ := p.Reserve(bytes, 0)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wholes[addr] = page
	p.surveyor.mapped(addr, bytes, page)
	return addr, nil
}

func (p *paper) FreeWhole(addr uint64) error {
	p.mu.Lock()
	page := p.wholes[addr]
	delete(p.wholes, addr)
	p.surveyor.unmapped(addr)
	p.mu.Unlock()
	return p.ReleasePage(page)
}
