"""What a fused function holds in place of arrays, numbers and the contents of histograms."""
