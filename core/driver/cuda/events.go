package cuda

import "github.com/gpupool/gpupool/core/driver"

func (d *device) CreateEvent() (driver.Event, error) {
	e, err := d.get(cuEventCreate, eventDisableTiming)
	return driver.Event(e.value), err
}

func (d *device) DestroyEvent(e driver.Event) error { return d.call(cuEventDestroy, uintptr(e)) }

func (d *device) Record(e driver.Event, s driver.Stream) error {
	return d.callOn(s, cuEventRecord, uintptr(e), uintptr(s))
}

func (d *device) RecordContext(e driver.Event) error {
	if !cuCtxRecordEvent.bound() {
		return driver.ErrNoContextEvents
	}
	return d.call(cuCtxRecordEvent, d.context, uintptr(e))
}

func (d *device) SynchronizeContext() error { return d.call(cuCtxSynchronize) }

func (d *device) Passed(e driver.Event) (bool, error) {
	r := d.try(cuEventQuery, cuEventQuery.needs, uintptr(e))
	if r == notReady {
		return false, nil
	}
	return r == success, d.check(cuEventQuery, r)
}

func (d *device) SynchronizeEvent(e driver.Event) error {
	return d.call(cuEventSynchronize, uintptr(e))
}

func (d *device) Wait(s driver.Stream, e driver.Event) error {
	return d.callOn(s, cuStreamWaitEvent, uintptr(s), uintptr(e), 0)
}
