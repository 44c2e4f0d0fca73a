"""Layer norm and RMSNorm: alone, fused with the residual sum, or along a split axis."""
