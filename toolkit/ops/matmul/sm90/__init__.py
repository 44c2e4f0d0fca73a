"""Matrix products on Hopper: one kernel, and the plain and the grouped product as its jobs."""
