"""The residual sum of a transformer's stream, inside the layer norm that reads it next."""
