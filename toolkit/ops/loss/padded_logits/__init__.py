"""The output layer and its cross-entropy, for a vocabulary whose logits would not fill whole vectors."""
