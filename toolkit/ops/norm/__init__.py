"""Layer norm, alone and fused with the residual sum."""
