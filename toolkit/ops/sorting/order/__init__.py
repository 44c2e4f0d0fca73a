"""`sort`, `argsort`, `topk`, `argmax` and `argmin`: one op finds the positions, and `gather` fetches the values."""
