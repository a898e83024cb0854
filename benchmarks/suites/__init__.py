"""Test modules that `bench_pytest` runs: the same bodies under each way of running ranks."""
