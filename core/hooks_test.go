package core

// MakeDefault has a pool stand as a device's shared one, since no name opens the simulator.
func MakeDefault(device string, p Pool) {
	defaultPools.Lock()
	defer defaultPools.Unlock()
	if defaultPools.byName == nil {
		defaultPools.byName = map[string]Pool{}
	}
	defaultPools.byName[device] = p
}
