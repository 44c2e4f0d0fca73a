"""The output layer and its cross-entropy, a chunk of the vocabulary at a time."""
