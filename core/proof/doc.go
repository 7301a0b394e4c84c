// Package proof tests gpupool's guarantees from outside. It has only tests.
//
// At its heart is one workload: a program over the whole API, in which each step is chosen by one
// number. It keeps a plain model of what every block and buffer holds, and queues kernels that
// write and check those contents. The workload runs
//
//   - on the simulator, under a property test that shrinks a failure (random_test.go);
//   - on the simulator, with each driver call failed in turn (faults_test.go);
//   - on a real device, against the clock (device_test.go).
//
// mutants.toml lists the faults that the simulated tests must be able to find. docs/guarantees.md says
// what is promised, and how to run each part.
package proof
