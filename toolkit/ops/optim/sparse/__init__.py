"""Parameter updates from a `SelectedRows`. Rows that it lacks keep their values and their state."""
