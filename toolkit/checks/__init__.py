"""Checks by value: of a sharding rule against one device, and of a backward against finite differences."""
