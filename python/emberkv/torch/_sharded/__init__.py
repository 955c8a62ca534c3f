"""Collections whose keys are spread over the ranks of a process group: see docs/sharding.md."""
