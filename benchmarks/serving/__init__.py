"""Benchmarks of the policy server. Each starts its own, on a free loopback port."""
