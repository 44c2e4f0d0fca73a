"""The ops behind `SelectedRows`. They add up equal rows by sorting, so every run gives the same bits."""
