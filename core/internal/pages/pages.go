// Package pages keeps a reserved range of addresses and the physical pages behind it.
// It decides nothing, and is not safe for concurrent use.
package pages

import (
	"cmp"
	"errors"

	"github.com/gpupool/gpupool/core/driver"
)

// Table knows which page is mapped where. Every call either succeeds or changes nothing.
type Table struct {
	memory    driver.Memory
	pageBytes uint64
	base      uint64
	span      uint64
	mapped    map[uint64]driver.Page // by address
	held      map[driver.Page]usage
	bytes     uint64

	PeakBytes uint64
	Moves     uint64
}

type usage struct {
	bytes    uint64
	mappings int // zero if the page awaits release
}

// New returns a Table that has reserved nothing yet.
func New(memory driver.Memory, pageBytes uint64) *Table {
	return &Table{
		memory: memory, pageBytes: pageBytes,
		mapped: map[uint64]driver.Page{}, held: map[driver.Page]usage{},
	}
}

// Bytes is the physical memory held.
func (t *Table) Bytes() uint64 { return t.bytes }

// Mapped reports whether a page is mapped at addr.
func (t *Table) Mapped(addr uint64) bool { return t.mapped[addr] != 0 }

// Reserve takes the range of addresses, once, and returns its start.
func (t *Table) Reserve(bytes uint64) (uint64, error) {
	base, err := t.memory.Reserve(bytes, t.pageBytes)
	if err == nil {
		t.base, t.span = base, bytes
	}
	return base, err
}

// Create maps a new page at addr. It may be shorter than the usual.
func (t *Table) Create(addr, bytes uint64) error {
	page, err := t.memory.CreatePage(bytes)
	if err != nil {
		return err
	}
	t.held[page] = usage{bytes: bytes}
	t.bytes += bytes
	if err := t.mapPage(addr, page); err != nil {
		return errors.Join(err, t.release(page))
	}
	t.PeakBytes = max(t.PeakBytes, t.Bytes())
	return nil
}

// Alias maps the page that is at from at addr too. A move ends with Unmap(from).
func (t *Table) Alias(addr, from uint64) error {
	err := t.mapPage(addr, t.mapped[from])
	if err == nil {
		t.Moves++
	}
	return err
}

// Unmap frees the address, and with its last address the page.
func (t *Table) Unmap(addr uint64) error {
	page := t.mapped[addr]
	if err := t.memory.Unmap(addr, t.held[page].bytes); err != nil {
		return err
	}
	delete(t.mapped, addr)
	if t.count(page, -1) == 0 {
		_ = t.release(page) // ReleaseStrays tries again, and reports
	}
	return nil
}

// ReleaseStrays gives back the pages that the driver refused to take before.
func (t *Table) ReleaseStrays() error {
	var first error
	for page, use := range t.held {
		if use.mappings == 0 {
			first = cmp.Or(first, t.release(page))
		}
	}
	return first
}

// Close gives back all that it can. It may be called again after an error.
func (t *Table) Close() error {
	var first error
	for addr := range t.mapped {
		first = cmp.Or(first, t.Unmap(addr))
	}
	if first = cmp.Or(first, t.ReleaseStrays()); first == nil && t.span != 0 {
		if first = t.memory.Unreserve(t.base, t.span); first == nil {
			t.span = 0
		}
	}
	return first
}

func (t *Table) mapPage(addr uint64, page driver.Page) error {
	if err := t.memory.Map(addr, t.held[page].bytes, page); err != nil {
		return err
	}
	t.mapped[addr] = page
	t.count(page, 1)
	return nil
}

// count changes how often a page is mapped, and returns that.
func (t *Table) count(page driver.Page, change int) int {
	use := t.held[page]
	use.mappings += change
	t.held[page] = use
	return use.mappings
}

func (t *Table) release(page driver.Page) error {
	err := t.memory.ReleasePage(page)
	if err == nil {
		t.bytes -= t.held[page].bytes
		delete(t.held, page)
	}
	return err
}
