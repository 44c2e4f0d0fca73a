"""Published models: for each family, its configuration, the names of its weights and its parallel plan."""
