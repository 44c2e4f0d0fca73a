"""The auxiliary loss that spreads tokens evenly over the experts."""
