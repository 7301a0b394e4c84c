package heap

import "math/rand/v2"

// A shape is a kind of program, whose sizes come from a seed. It allocates through take, which may be refused.
type shape func(r *rig, random *rand.Rand, take func(size uint64, stream int) Block)

var shapes = map[string]shape{
	"growing": growing, "sawtooth": sawtooth, "phased": phased, "survivors": survivors, "streams": manyStreams, "churn": churn,
}

// between is spread evenly over the powers of two.
func between(random *rand.Rand, least, most uint64) uint64 {
	doublings := 0
	for least<<(doublings+1) < most {
		doublings++
	}
	low := least << random.IntN(doublings+1)
	return low + random.Uint64N(min(low, most-low))
}

// growing has a temporary that is larger at each step, and keeps a result of each.
func growing(r *rig, random *rand.Rand, take func(uint64, int) Block) {
	size, step, result := between(random, 64*mib, 2*gib), between(random, 256*kib, 8*mib), between(random, 4*kib, 16*mib)
	keptFirst := random.IntN(2) == 0
	for range 300 {
		temporary := take(size, 0)
		if size += step; keptFirst {
			take(result, 0)
			r.free(temporary)
		} else {
			r.free(temporary)
			take(result, 0)
		}
	}
}

// sawtooth builds up layers and takes them down again, as a training step does, at a new scale each time.
func sawtooth(r *rig, random *rand.Rand, take func(uint64, int) Block) {
	layers := make([]uint64, 60)
	for i := range layers {
		layers[i] = between(random, 64*kib, 256*mib)
	}
	for range 12 {
		scale := 50 + random.Uint64N(100)
		var saved []Block
		for _, size := range layers {
			scratch := take(2*size*scale/100, 0)
			saved = append(saved, take(size*scale/100, 0))
			r.free(scratch)
		}
		for i := len(saved) - 1; i >= 0; i-- {
			gradient := take(layers[i]*scale/100, 0)
			r.free(saved[i], gradient)
		}
	}
}

// phased fills the same room with blocks of one size after another.
func phased(r *rig, random *rand.Rand, take func(uint64, int) Block) {
	for range 6 {
		size := between(random, 256*kib, 4*gib)
		var all []Block
		for range max(4*gib/size, 1) {
			all = append(all, take(size, 0))
		}
		r.free(all...)
	}
}

// survivors keeps a block beside each temporary, and then wants the temporaries' room for one block.
func survivors(r *rig, random *rand.Rand, take func(uint64, int) Block) {
	temporary, kept := between(random, 5*mib, 128*mib), between(random, 256, maxMiddling)
	var temporaries []Block
	for range 200 {
		temporaries = append(temporaries, take(temporary, 0))
		take(kept, 0)
	}
	r.free(temporaries...)
	r.free(take(200*temporary, 0))
}

// manyStreams has each in turn make a burst of blocks, and keep a few.
func manyStreams(r *rig, random *rand.Rand, take func(uint64, int) Block) {
	size := between(random, 64*kib, 8*mib)
	for stream := range 32 {
		var burst []Block
		for i := range 512 * mib / size {
			if b := take(size, stream); i%64 != 0 {
				burst = append(burst, b)
			}
		}
		r.free(burst...)
		r.device.now += r.device.lag // the host waits for the stream
	}
}

// churn replaces blocks of every size at random.
func churn(r *rig, random *rand.Rand, take func(uint64, int) Block) {
	slots := make([]Block, 200)
	for range 2000 {
		i := random.IntN(len(slots))
		r.free(slots[i])
		slots[i] = take(between(random, 256, 512*mib), 0)
	}
}
