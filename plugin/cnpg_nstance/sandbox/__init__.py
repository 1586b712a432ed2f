"""A real control plane with a simulated cloud, for the demo, the tests and the benchmarks."""
