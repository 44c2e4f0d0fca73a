"""Hardware, prices and the search for a plan."""
