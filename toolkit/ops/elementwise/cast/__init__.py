"""Changes of dtype."""
